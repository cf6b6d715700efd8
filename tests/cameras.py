"""Cameras on this machine: Motion JPEG and snapshots over HTTP, and H.264 over RTSP. Each films a colour or a scene."""

import base64
import contextlib
import io
import itertools
import re
import socketserver
import struct
import threading
import time

import av
from PIL import Image


def filmed(colour, size=(64, 48)):
    """In place of a colour, it takes a picture, or a function that gives the picture of the moment."""
    colour = colour() if callable(colour) else colour
    return colour if isinstance(colour, Image.Image) else Image.new("RGB", size, colour)


def jpeg(colour, size=(64, 48)):
    filmed(colour, size).save(data := io.BytesIO(), "JPEG")
    return data.getvalue()


def save_video(path, colours, rate=25):
    with av.open(str(path), "w") as file:
        video = file.add_stream("libx264", rate)
        for number, image in enumerate(map(filmed, colours)):
            if not number:
                video.width, video.height = image.size
            file.mux(video.encode(av.VideoFrame.from_image(image)))
        file.mux(video.encode())
    return path


class Camera(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, fps=25, colour="red", login=None, address=("127.0.0.1", 0)):
        super().__init__(address, _Viewer)
        self.fps, self.colour, self.login, self.port = fps, colour, login, self.server_address[1]
        # "on"; "off", which closes connections; or "frozen", which leaves them open and silent.
        self.mode = "on"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.mode = "off"
        self.shutdown()
        self.server_close()

    def ticks(self):
        start = time.monotonic()
        for number in itertools.count():
            time.sleep(max(0, start + number / self.fps - time.monotonic()))
            if self.mode == "off":
                return
            if self.mode == "on":
                yield number


class _Viewer(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):
            while self.server.mode != "off" and (head := b"".join(iter(self._line, b"")).decode()):
                (self._rtsp if " RTSP/" in head else self._http)(head)

    def _line(self):
        return line if (line := self.rfile.readline()).strip() else b""

    def _admits(self, head):
        return not self.server.login or base64.b64encode(self.server.login.encode()).decode() in head

    def _http(self, head):
        send, camera = self.wfile.write, self.server
        if not self._admits(head):
            send(b'HTTP/1.0 401 Unauthorized\r\nWWW-Authenticate: Basic realm="c"\r\nContent-Length: 0\r\n\r\n')
        elif "snapshot" in head:
            data = jpeg(camera.colour)
            send(b"HTTP/1.0 200 OK\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data))
        else:
            send(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace;boundary=frame\r\n\r\n")
            for _ in camera.ticks():
                data = jpeg(camera.colour)
                part = b"Content-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(data), data)
                send(part + b"--frame\r\n" if "esp32" in head else b"--frame\r\n" + part)
        raise ConnectionAbortedError

    def _rtsp(self, head):
        verb, turn = head.split()[0], re.search(r"CSeq: (\d+)", head)[1]
        # Its name is not UTF-8.
        body = "v=0\r\ns=Tür\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:0\r\n"
        body *= verb == "DESCRIBE"
        status = "200 OK" if self._admits(head) else '401 Unauthorized\r\nWWW-Authenticate: Basic realm="c"'
        fields = f"CSeq: {turn}\r\nSession: 1\r\nTransport: RTP/AVP/TCP;interleaved=0-1\r\nContent-Length: {len(body)}"
        self.wfile.write(f"RTSP/1.0 {status}\r\n{fields}\r\n\r\n{body}".encode("latin-1"))
        if verb == "PLAY":
            self._film()

    def _film(self):
        camera, counter, encoder = self.server, itertools.count(), av.CodecContext.create("libx264", "w")
        (encoder.width, encoder.height), encoder.pix_fmt, encoder.gop_size = filmed(camera.colour).size, "yuv420p", 10
        encoder.options = {"tune": "zerolatency", "preset": "ultrafast"}
        for number in camera.ticks():
            for packet in encoder.encode(av.VideoFrame.from_image(filmed(camera.colour))):
                units = re.split(b"\0{2,3}\1", bytes(packet))[1:]
                for unit in units:
                    stamp, is_last = int(number * 90000 / camera.fps), unit is units[-1]
                    rtp = struct.pack("!BBHII", 0x80, 96 | is_last << 7, next(counter) % 65536, stamp, 1) + unit
                    self.wfile.write(struct.pack("!cBH", b"$", 0, len(rtp)) + rtp)
        raise ConnectionAbortedError
