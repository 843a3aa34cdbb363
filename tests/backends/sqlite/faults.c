/* Preloaded into a test's process: while FAIL_FLUSHES is above 0, flushes of the file that ends in
   FAIL_SUFFIX fail and count it down. While FAIL_WRITES is set, writes to that file find the disk full.
   BREAK_AT=N fails the Nth write or flush of that file from then on, and BREAK_FOR=M the M-1 after it too.
   Such a write has still stored its bytes, as when they were there before. The later ones store nothing. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_target(int fd) {
    const char *suffix = getenv("FAIL_SUFFIX");
    char link[64], name[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, name, sizeof name - 1);
    return suffix && length >= (ssize_t)strlen(suffix) && !strcmp(name + length - strlen(suffix), suffix);
}

/* 1 for the first broken call, 2 for a later one, 0 for a successful one. */
static int breaks(int fd) {
    static int calls;
    const char *at = getenv("BREAK_AT");
    if (!at) return calls = 0;
    if (!is_target(fd)) return 0;
    int since = ++calls - atoi(at);
    return since < 0 || since >= atoi(getenv("BREAK_FOR")) ? 0 : since ? 2 : 1;
}

int fsync(int fd) {
    if (breaks(fd)) return errno = EIO, -1;
    const char *left = getenv("FAIL_FLUSHES");
    if (!left || atoi(left) <= 0 || !is_target(fd)) return syscall(SYS_fsync, fd);
    char fewer[16];
    snprintf(fewer, sizeof fewer, "%d", atoi(left) - 1);
    setenv("FAIL_FLUSHES", fewer, 1);
    errno = EIO;
    return -1;
}

int fdatasync(int fd) { return fsync(fd); }

ssize_t pwrite64(int fd, const void *data, size_t count, off64_t offset) {
    int broken = breaks(fd);
    if (broken == 1) syscall(SYS_pwrite64, fd, data, count, offset);
    if (broken) return errno = ENOSPC, -1;
    if (!getenv("FAIL_WRITES") || !is_target(fd)) return syscall(SYS_pwrite64, fd, data, count, offset);
    errno = ENOSPC;
    return -1;
}

ssize_t pwrite(int fd, const void *data, size_t count, off_t offset) { return pwrite64(fd, data, count, offset); }
