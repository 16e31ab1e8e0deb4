"""Answer a posted image with its mask. All of the server's threads share one engine.

Usage: python examples/web_server.py model.plan 8000
       curl --data-binary @photo.jpg http://127.0.0.1:8000 -o mask.png

It takes images of up to 20 MB, 25 megapixels and 16384 pixels a side, four at a time.
"""

import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# A small file can decode to a huge image. If this is set before OpenCV is imported, it refuses one from its header.
os.environ["OPENCV_IO_MAX_IMAGE_PIXELS"] = "25000000"

import cv2
import numpy as np

from runtime import Engine, MamError

MAX_BYTES = 20_000_000
MAX_SIDE = 16384
slots = threading.Semaphore(4)  # Further requests wait unread, so that memory does not grow with their number.


class Handler(BaseHTTPRequestHandler):
    timeout = 30  # A client that is silent for this many seconds loses its slot.

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal():
            return self.send_error(411, "Give the image's size in bytes as Content-Length")
        if len(length) > 20 or not 0 < int(length) <= MAX_BYTES:
            return self.send_error(413, "Post an image of at most 20 MB")
        with slots:
            content = self.rfile.read(int(length))
            if len(content) < int(length):
                return self.send_error(400, "The image is shorter than its Content-Length")
            return self.answer(content)

    def answer(self, content: bytes) -> None:
        try:
            image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
        except cv2.error:
            return self.send_error(413, "Post an image of at most 25 megapixels")
        if image is None:
            return self.send_error(400, "That is not an image")
        if max(image.shape) > MAX_SIDE:
            return self.send_error(413, f"Post an image of at most {MAX_SIDE} pixels a side")
        try:
            saliency = engine.predict(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), refine=True)
        except MamError as error:
            return self.send_error(500, explain=str(error))
        self.send_response(200)
        self.send_header("Content-Type", "image/png")
        self.end_headers()
        self.wfile.write(cv2.imencode(".png", cv2.convertScaleAbs(saliency, alpha=255))[1])
        return None


with Engine(sys.argv[1]) as engine, ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler) as server:
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
