"""A Motion JPEG camera on loopback."""

import socket
import time
from contextlib import contextmanager, suppress
from itertools import count
from threading import Event, Thread

import cv2

from support.scenes import draw_scene

HEADER = b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace;boundary=x\r\n\r\n"
PART = b"--x\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n"


@contextmanager
def serve_camera(is_sending=None):
    """Yields its URL and its connections, which stay open but idle while `is_sending` is clear."""
    listener, connections = socket.create_server(("127.0.0.1", 0)), []
    is_sending = is_sending or Event()

    def send_frames(connection):
        with suppress(OSError):
            connection.sendall(HEADER)
            for index in count():
                if not is_sending.is_set():
                    return
                image = draw_scene((True, 10, 20, 60), seed=index)
                jpeg = cv2.imencode(".jpg", image[..., ::-1])[1].tobytes()
                connection.sendall(PART % (len(jpeg), jpeg))
                time.sleep(1 / 30)

    def accept_connections():
        with suppress(OSError):
            while True:
                connections.append(listener.accept()[0])
                Thread(target=send_frames, args=connections[-1:], daemon=True).start()

    is_sending.set()
    Thread(target=accept_connections, daemon=True).start()
    with listener:
        port = listener.getsockname()[1]
        yield f"http://ann:secret@127.0.0.1:{port}/video?key=secret", connections
    is_sending.clear()
