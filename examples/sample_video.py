"""Write a short video to try the toolkit on: a camera move over NASA's public-domain portrait of Eileen Collins.

Usage: python examples/sample_video.py sample.mp4    (the photograph comes with scikit-image, in the export extra)
"""

import sys

import av
import cv2
import numpy as np
import skimage.data

photo = skimage.data.astronaut()
with av.open(sys.argv[1], "w") as container:
    stream = container.add_stream("libx264", 25, {"crf": "18"})
    stream.width, stream.height = 480, 360
    for t in np.linspace(0, 1, 24):
        view = np.array([[1 + 0.15 * t, 0, -20 - 10 * t], [0, 1 + 0.15 * t, -8 * t]])
        frame = av.VideoFrame.from_ndarray(cv2.warpAffine(photo, view, (480, 360)), "rgb24")
        container.mux(stream.encode(frame))
    container.mux(stream.encode())
