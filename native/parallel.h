// A parallel loop on a shared pool of sleeping threads.

#pragma once

#include <cstddef>
#include <functional>

namespace jinfinity {

// Runs task(0) to task(count - 1) on at most `threads` threads, the caller's among them, and
// returns when all have finished. Zero threads means one for each CPU that the caller may use.
// Several threads may call this at once. The task must not throw.
void parallel_for(std::size_t count, std::size_t threads,
                  const std::function<void(std::size_t)>& task);

}  // namespace jinfinity
