// The caller posts a loop and starts on it at once; workers join as they wake, and everyone takes
// the next index from one counter. So a loop never waits for a worker that has not started, which
// matters when XLA and the disk threads are using the same cores.

#include "parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>
#include <system_error>
#include <thread>

namespace jinfinity {
namespace {

std::size_t usable_cpus() {
#if defined(__linux__)
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

struct Loop {
  const std::function<void(std::size_t)>& task;
  const std::size_t count;
  std::size_t vacancies;    // Workers that may still join. Guarded by the pool's mutex.
  std::size_t running = 0;  // Workers that have joined and not left. Guarded likewise.
  std::atomic<std::size_t> next{0};

  void drain() {
    for (std::size_t index = next++; index < count; index = next++) task(index);
  }
};

class Pool {
 public:
  void run(Loop& loop) {
    const std::size_t wanted = loop.vacancies;
    std::unique_lock lock(mutex_);
    grow(wanted);
    open_.push_back(&loop);
    lock.unlock();
    for (std::size_t i = 0; i < wanted; ++i) posted_.notify_one();

    loop.drain();

    lock.lock();
    open_.remove(&loop);
    left_.wait(lock, [&] { return loop.running == 0; });
  }

 private:
  void grow(std::size_t workers) {
    try {
      for (; workers_ < workers; ++workers_) std::thread(&Pool::work, this).detach();
    } catch (const std::system_error&) {
      // At the system's limit on threads, fewer of them still give the same result.
    }
  }

  void work() {
    std::unique_lock lock(mutex_);
    for (;;) {
      posted_.wait(lock, [&] { return !open_.empty(); });
      Loop& loop = *open_.front();
      if (--loop.vacancies == 0) open_.pop_front();
      ++loop.running;
      lock.unlock();

      loop.drain();

      lock.lock();
      if (--loop.running == 0) left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_, left_;
  std::list<Loop*> open_;
  std::size_t workers_ = 0;
};

// Never destroyed, because its workers sleep on it until the process ends. A forked child has none
// of those workers and may have inherited a locked mutex, so it gets a pool of its own.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

void parallel_for(std::size_t count, std::size_t threads,
                  const std::function<void(std::size_t)>& task) {
  if (count == 0) return;
  if (count == 1) return task(0);

  Loop loop{task, count, std::min(count, threads ? threads : usable_cpus()) - 1};
  if (loop.vacancies == 0) return loop.drain();
  pool->run(loop);
}

}  // namespace jinfinity
