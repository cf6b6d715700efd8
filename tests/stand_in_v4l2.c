/* A V4L2 camera at /dev/video-stalling, for LD_PRELOAD. After each opening it gives a few frames, and then stalls.
   The frame is the content of the file that FRAME names: 64 by 48 pixels, as a JPEG or else as YUYV. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/videodev2.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { BUFFERS = 8, BUFFER_BYTES = 65536, FRAMES = 3 };
static int camera = -1, blocks, given, frame_bytes;
static unsigned char frame[BUFFER_BYTES];

int open64(const char *path, int flags, ...) {
    int (*real)(const char *, int, ...) = dlsym(RTLD_NEXT, "open64");
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    if (strcmp(path, "/dev/video-stalling")) return real(path, flags, mode);
    if (camera >= 0) return errno = EBUSY, -1;
    int file = real(getenv("FRAME"), O_RDONLY);
    frame_bytes = read(file, frame, sizeof frame);
    close(file);
    camera = memfd_create("camera", 0), blocks = !(flags & O_NONBLOCK), given = 0;
    for (int at = 0; at < BUFFERS; at++) pwrite(camera, frame, sizeof frame, at * BUFFER_BYTES);
    return camera;
}

int close(int file) {
    if (file == camera) camera = -1;
    return ((int (*)(int))dlsym(RTLD_NEXT, "close"))(file);
}

int ioctl(int file, unsigned long request, void *data) {
    if (file != camera) return ((int (*)(int, unsigned long, void *))dlsym(RTLD_NEXT, "ioctl"))(file, request, data);
    struct v4l2_buffer *buffer = data;
    struct v4l2_pix_format *format = &((struct v4l2_format *)data)->fmt.pix;
    switch ((unsigned)request) {
    case VIDIOC_QUERYCAP:
        ((struct v4l2_capability *)data)->capabilities = V4L2_CAP_VIDEO_CAPTURE | V4L2_CAP_STREAMING;
        return 0;
    case VIDIOC_G_INPUT:
        return *(int *)data = 0;
    case VIDIOC_G_FMT:
    case VIDIOC_S_FMT:
        format->width = 64, format->height = 48;
        format->pixelformat = frame[0] == 0xff ? V4L2_PIX_FMT_MJPEG : V4L2_PIX_FMT_YUYV;
        return 0;
    case VIDIOC_G_PARM:
        ((struct v4l2_streamparm *)data)->parm.capture.timeperframe = (struct v4l2_fract){1, 25};
        return 0;
    case VIDIOC_REQBUFS:
        ((struct v4l2_requestbuffers *)data)->count = BUFFERS;
        return 0;
    case VIDIOC_QUERYBUF:
        buffer->length = BUFFER_BYTES, buffer->m.offset = buffer->index * BUFFER_BYTES;
        return 0;
    case VIDIOC_DQBUF:
        while (given == FRAMES && blocks) pause();
        if (given == FRAMES) return errno = EAGAIN, -1;
        buffer->index = given++, buffer->bytesused = frame_bytes, buffer->timestamp.tv_usec = 40000 * given;
        return 0;
    case VIDIOC_ENUMINPUT:
    case VIDIOC_QBUF:
    case VIDIOC_STREAMON:
    case VIDIOC_STREAMOFF:
        return 0;
    }
    return errno = EINVAL, -1;
}
