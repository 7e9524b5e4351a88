/* Runs kernels that were compiled for another processor or system, under an emulator. remote.py is its client.
 *
 * Usage: server LIBRARY OPENMP_RUNTIME. Every number on standard input and output is an int64. A request has:
 * the function's name in 32 bytes; the position of its double argument, or -1; blocks of memory, each with its size;
 * and pointers to patch, each as a block and offset to write to, and a block and offset to point to. Block 0 holds the
 * arguments. The reply has the function's result, and then the blocks. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#include <windows.h>
#define open_library(path) LoadLibraryA(path)
#define find(library, name) (void *)GetProcAddress(library, name)
#else
#include <dlfcn.h>
#define open_library(path) dlopen(path, RTLD_NOW)
#define find dlsym
#endif

static void receive(void *to, size_t bytes) {
    if (fread(to, 1, bytes, stdin) != bytes) exit(0);
}

static int64_t number(void) {
    int64_t value;
    return receive(&value, 8), value;
}

int main(int count, char **paths) {
    void *library = open_library(paths[1]), *runtime = open_library(paths[2]);
    if (!library || !runtime) return fputs("can't open the libraries\n", stderr), 1;
#ifdef _WIN32
    _setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
#endif
    const char *names[] = {"omp_get_thread_num",       "omp_get_num_threads",     "GOMP_parallel",
                           "__kmpc_global_thread_num", "__kmpc_push_num_threads", "__kmpc_fork_call"};
    void *functions[6];
    for (int i = 0; i < 6; i++) functions[i] = find(runtime, names[i]);
    int64_t (*use_openmp)(void *) = find(library, "use_openmp");
    if (use_openmp) use_openmp(functions);

    for (char name[32];; fflush(stdout)) {
        receive(name, sizeof name);
        int64_t double_at = number(), blocks = number(), sizes[64];
        char *allocated[64], *block[64];
        for (int i = 0; i < blocks; i++) {
            allocated[i] = malloc((sizes[i] = number()) + 64);
            receive(block[i] = allocated[i] + (-(uintptr_t)allocated[i] & 63), sizes[i]);
        }
        for (int64_t pointers = number(), p[4]; pointers--;) {
            receive(p, sizeof p);
            *(char **)(block[p[0]] + p[1]) = block[p[2]] + p[3];
        }
        int64_t *a = (int64_t *)block[0];
        double real = 0;
#ifndef _WIN32 /* Windows passes a double after the fourth argument as any other; elsewhere it has a register of its own */
        if (double_at >= 0) memcpy(&real, a + double_at, 8), memmove(a + double_at, a + double_at + 1, 8 * (15 - double_at));
#endif
        int64_t (*function)() = find(library, name);
        int64_t result = function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13],
                                  a[14], real);
        fwrite(&result, 8, 1, stdout);
        for (int i = 0; i < blocks; i++) fwrite(block[i], 1, sizes[i], stdout), free(allocated[i]);
    }
}
