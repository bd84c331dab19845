// Preloaded, this makes the paths that have "/nfs/" in them behave as on a shared file system. NFS_FAULTS names how:
//
//   busy    a file that NFS has renamed to .nfsXXXX, because someone reads it, cannot be removed
//   slow    each open and stat takes a millisecond
//   stale   every other open, stat and read of a thread fails with ESTALE
//   dead    every read of an optimizer's file fails with ESTALE
//   late    a file that another process has made cannot be seen for a second
//   locks   every lock is granted, as where locks hold only on one machine

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int has(const char* fault) {
    return getenv("NFS_FAULTS") && strstr(getenv("NFS_FAULTS"), fault);
}

static int isTooNew(const char* path) {
    struct statx facts;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return strstr(path, "/output") && syscall(SYS_statx, AT_FDCWD, path, 0, STATX_ALL, &facts) == 0 &&
           S_ISREG(facts.stx_mode) &&
           (now.tv_sec - facts.stx_btime.tv_sec) * 1e9 + (now.tv_nsec - facts.stx_btime.tv_nsec) < 1e9;
}

/// Returns the error of a look-up, or 0.
static int lookUp(const char* path, int creates) {
    static __thread int calls;
    if (!strstr(path, "/nfs/"))
        return 0;
    if (has("slow"))
        usleep(1000);
    if (has("stale") && ++calls % 2 == 1)
        return ESTALE;
    return has("late") && !creates && isTooNew(path) ? ENOENT : 0;
}

int open(const char* path, int flags, ...) {
    va_list more;
    va_start(more, flags);
    const int mode = va_arg(more, int);
    va_end(more);
    const int error = lookUp(path, flags & O_CREAT);
    return error ? (errno = error, -1) : (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

int stat(const char* path, struct stat* status) {
    // A folder's own handle is in use all the time, and so stays fresh.
    const int result = (int)syscall(SYS_newfstatat, AT_FDCWD, path, status, 0);
    const int error = result == 0 && (has("slow") || S_ISREG(status->st_mode)) ? lookUp(path, 0) : 0;
    return error ? (errno = error, -1) : result;
}

ssize_t pread(int file, void* into, size_t bytes, off_t offset) {
    static __thread int calls;
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if ((has("stale") || has("dead")) && readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/nfs/") &&
        (has("dead") ? strstr(path, "optim_states") != NULL : ++calls % 2 == 1))
        return errno = ESTALE, -1;
    return syscall(SYS_pread64, file, into, bytes, offset);
}

int flock(int file, int operation) {
    return has("locks") ? 0 : (int)syscall(SYS_flock, file, operation);
}

int unlinkat(int folder, const char* name, int flags) {
    return has("busy") && strstr(name, ".nfs") ? (errno = EBUSY, -1) : (int)syscall(SYS_unlinkat, folder, name, flags);
}

int remove(const char* path) {
    return unlinkat(AT_FDCWD, path, 0) == 0 ? 0 : errno == EISDIR ? rmdir(path) : -1;
}
