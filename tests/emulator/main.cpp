// A library that launches KERNEL, from the file SOURCE.
#include "cuda.h"
#include SOURCE

template <class Arguments> Arguments argument_of(void (*)(Arguments));
static decltype(argument_of(KERNEL)) arguments;

enum Outcome { DONE, WRONG_SIZE, DEADLOCK };

extern "C" [[gnu::visibility("default")]] Outcome emulate(const void* bytes, size_t size, unsigned blocks, unsigned threads,
                                                          size_t shared_bytes, unsigned resident) {
  if (size != sizeof arguments) return WRONG_SIZE;
  memcpy(&arguments, bytes, size);
  machine::body = [] { KERNEL(arguments); };
  return machine::launch(blocks, threads, shared_bytes, resident) ? DONE : DEADLOCK;
}
