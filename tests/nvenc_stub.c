/* A stand-in for libcuda and libnvidia-encode that lets the real FFmpeg open NVENC and upload frames without a GPU.
 * It prints the calls that matter, and encodes nothing. The test adds a no-op for every other function of libcuda. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int event(const char *name, long context) { printf("%s %ld\n", name, context); return fflush(stdout); }

static __thread long stack[16], depth;
int cuCtxPushCurrent_v2(long context) { stack[++depth] = context; return 0; }
int cuCtxPopCurrent_v2(long *context) { *context = stack[depth--]; return 0; }
int cuCtxGetCurrent(long *context) { *context = stack[depth]; return 0; }
int cuCtxCreate_v2(long *context) { cuCtxPushCurrent_v2(*context = 99); return event("create_context", 99); }
int cuCtxDestroy_v2(long context) { return event("destroy_context", context); }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 256; return 0; }
int cuDeviceComputeCapability(int *major, int *minor) { *major = *minor = 8; return 0; }
int cuMemAlloc_v2(void **address, size_t size) { return !(*address = malloc(size)); }
int cuMemcpy2DAsync_v2(void) { return event("upload", stack[depth]); }

static int succeed(void) { return 0; }
static const char *last_error(void) { return ""; }
static int count_codecs(void *session, uint32_t *count) { *count = 1; return 0; }
static int list_codecs(void *session, void *guids, uint32_t size, uint32_t *count) {
    memcpy(guids, "\x62\x27\xc8\x6b\x63\x4e\xa4\x4c\xaa\x85\x1e\x50\xf3\x21\xf6\xbf", 16); /* H.264 */
    return count_codecs(session, count);
}
static int capability(void *session, uint64_t guid_low, uint64_t guid_high, void *query, int *value) {
    *value = 4096;
    return 0;
}
static long packets;
static int next_packet(void *session, long *bitstream) {
    bitstream[5] = packets++; /* NV_ENC_LOCK_BITSTREAM.outputTimeStamp */
    return 0;
}
static int open_session(long *parameters, long *session) {
    const int unsupported_device = 2;
    if (getenv("STUB_HAS_NO_ENCODER")) return unsupported_device;
    packets = 0;
    *session = parameters[1]; /* The CUDA context. */
    return event("open_session", *session);
}
static int close_session(long session) { return event("close_session", session); }

int NvEncodeAPIGetMaxSupportedVersion(uint32_t *version) { *version = 0xfff; return 0; }

/* The indices are positions in NV_ENCODE_API_FUNCTION_LIST, whose pointers follow an eight-byte header. */
int NvEncodeAPICreateInstance(void **list) {
    void **functions = list + 1;
    for (int index = 0; index < 48; index++) functions[index] = succeed;
    functions[1] = count_codecs;
    functions[4] = list_codecs;
    functions[7] = capability;
    functions[17] = next_packet;
    functions[27] = close_session;
    functions[29] = open_session;
    functions[37] = last_error;
    return 0;
}
