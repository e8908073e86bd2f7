// Preloaded by hot_path.py. operator new goes through malloc, so this sees it too.
#include <stddef.h>

void* __libc_malloc(size_t size);  // NOLINT(bugprone-reserved-identifier): glibc's own

static __thread int count __attribute__((tls_model("initial-exec")));

void* malloc(size_t size) {
  ++count;
  return __libc_malloc(size);
}

int allocations_of_this_thread(void) { return count; }
