/* Preloaded, this makes the directory "faulty" behave as a full NFS export does: writes succeed,
 * and the first close of a file that is open for writing reports that they were lost. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int close(int fd) {
    static int is_reported;
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    int is_faulty = readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/faulty/")
        && (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDONLY;
    int result = syscall(SYS_close, fd);
    if (!is_faulty || is_reported)
        return result;
    is_reported = 1;
    errno = ENOSPC;
    return -1;
}
