"""Answer a posted image with its mask. All of the server's threads share one engine.

Usage: python examples/web_server.py model.plan 8000
       curl --data-binary @photo.jpg http://127.0.0.1:8000 -o mask.png
"""

import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np

from runtime import Engine

MOST_BYTES = 20_000_000


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        if not 0 < length <= MOST_BYTES:
            return self.send_error(413, "Post an image of at most 20 MB")
        image = cv2.imdecode(np.frombuffer(self.rfile.read(length), np.uint8), cv2.IMREAD_COLOR)
        if image is None:
            return self.send_error(400, "That is not an image")
        (saliency,) = engine.stream([cv2.cvtColor(image, cv2.COLOR_BGR2RGB)])
        self.send_response(200)
        self.send_header("Content-Type", "image/png")
        self.end_headers()
        self.wfile.write(cv2.imencode(".png", cv2.convertScaleAbs(saliency, alpha=255))[1])
        return None


with Engine(sys.argv[1]) as engine, ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler) as server:
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
