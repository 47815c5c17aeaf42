/* Loaded with LD_PRELOAD. Before a process changes a file below $FAULTS_FOLDER, it asks gate.py whether it may.
 *
 * The question is "CALL PATH". The answer is an int: 0 to go on, an errno to fail with, or -1 to write only half.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#define REAL(name) ({ static __typeof__(name) *real; real ? real : (real = dlsym(RTLD_NEXT, #name)); })
#define FAIL_IF_TOLD(question) int answer = (question); if (answer > 0) { errno = answer; return -1; }

static int ask(const char *call, const char *path) {
    const char *folder = getenv("FAULTS_FOLDER"), *gate = getenv("FAULTS_GATE");
    if (!folder || !gate || strncmp(path, folder, strlen(folder))) return 0;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, gate, sizeof address.sun_path - 1);
    char question[2 * PATH_MAX];
    int length = snprintf(question, sizeof question, "%s %s", call, path);
    int answer = 0, connection = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (TEMP_FAILURE_RETRY(connect(connection, (struct sockaddr *)&address, sizeof address)) == 0) {
        TEMP_FAILURE_RETRY(send(connection, question, length, MSG_NOSIGNAL));
        TEMP_FAILURE_RETRY(recv(connection, &answer, sizeof answer, 0));
    }
    close(connection);
    return answer;
}

static int ask_by_descriptor(const char *call, int descriptor) {
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 ? ask(call, path) : 0;
}

static int ask_by_name(const char *call, int folder, const char *name) {
    char given[PATH_MAX], parent[PATH_MAX], path[2 * PATH_MAX];
    if (name[0] == '/' || folder == AT_FDCWD) snprintf(given, sizeof given, "%s", name);
    else snprintf(given, sizeof given, "/proc/self/fd/%d/%s", folder, name);
    const char *last = basename(strdupa(given));
    if (!realpath(dirname(given), parent)) return 0;
    snprintf(path, sizeof path, "%s/%s", parent, last);
    return ask(call, path);
}

static int exists(int folder, const char *name) { return faccessat(folder, name, F_OK, 0) == 0; }

int openat64(int folder, const char *name, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    FAIL_IF_TOLD(flags & O_CREAT && !exists(folder, name) ? ask_by_name("create", folder, name) : 0)
    return REAL(openat64)(folder, name, flags, mode);
}

int open64(const char *name, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return openat64(AT_FDCWD, name, flags, mode);
}

int openat(int, const char *, int, ...) __attribute__((alias("openat64")));
int open(const char *, int, ...) __attribute__((alias("open64")));

ssize_t write(int descriptor, const void *bytes, size_t size) {
    FAIL_IF_TOLD(size ? ask_by_descriptor("write", descriptor) : 0)
    return REAL(write)(descriptor, bytes, answer ? (size + 1) / 2 : size);
}

ssize_t writev(int descriptor, const struct iovec *pieces, int count) {
    FAIL_IF_TOLD(ask_by_descriptor("write", descriptor))
    return REAL(writev)(descriptor, pieces, count);
}

ssize_t sendfile64(int to, int from, off64_t *offset, size_t size) {
    FAIL_IF_TOLD(ask_by_descriptor("write", to))
    return REAL(sendfile64)(to, from, offset, size);
}

int fsync(int descriptor) {
    FAIL_IF_TOLD(ask_by_descriptor("sync", descriptor))
    return REAL(fsync)(descriptor);
}

int renameat(int old_folder, const char *old, int new_folder, const char *new) {
    FAIL_IF_TOLD(ask_by_name("rename", new_folder, new))
    return REAL(renameat)(old_folder, old, new_folder, new);
}

int mkdirat(int folder, const char *name, mode_t mode) {
    FAIL_IF_TOLD(exists(folder, name) ? 0 : ask_by_name("mkdir", folder, name))
    return REAL(mkdirat)(folder, name, mode);
}

int linkat(int old_folder, const char *old, int new_folder, const char *new, int flags) {
    FAIL_IF_TOLD(ask_by_name("link", new_folder, new))
    return REAL(linkat)(old_folder, old, new_folder, new, flags);
}

int unlinkat(int folder, const char *name, int flags) {
    FAIL_IF_TOLD(exists(folder, name) ? ask_by_name("remove", folder, name) : 0)
    return REAL(unlinkat)(folder, name, flags);
}

int rename(const char *old, const char *new) { return renameat(AT_FDCWD, old, AT_FDCWD, new); }
int mkdir(const char *name, mode_t mode) { return mkdirat(AT_FDCWD, name, mode); }
int link(const char *old, const char *new) { return linkat(AT_FDCWD, old, AT_FDCWD, new, 0); }
int unlink(const char *name) { return unlinkat(AT_FDCWD, name, 0); }
int rmdir(const char *name) { return unlinkat(AT_FDCWD, name, AT_REMOVEDIR); }
