// A library that launches KERNEL, from the file SOURCE.
#include <array>  // before __noinline__, which the standard library uses, becomes a macro

#include "cuda.h"
#include SOURCE

template <class Arguments> Arguments argument_of(void (*)(Arguments));
static decltype(argument_of(KERNEL)) arguments;

enum Outcome { DONE, WRONG_SIZE, DEADLOCK, OVERREAD };

extern "C" [[gnu::visibility("default")]] Outcome emulate(const void* bytes, size_t size, unsigned blocks,
                                                          unsigned threads, size_t shared_bytes, unsigned resident,
                                                          u64 end) {
  if (size != sizeof arguments) return WRONG_SIZE;
  memcpy(&arguments, bytes, size);
  machine::body = [] { KERNEL(arguments); };
  machine::end = end;
  machine::overread = false;
  if (!machine::launch(blocks, threads, shared_bytes, resident)) return DEADLOCK;
  return machine::overread ? OVERREAD : DONE;
}
