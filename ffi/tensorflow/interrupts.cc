#include "interrupts.h"

#include <dlfcn.h>
#include <signal.h>

#include <atomic>
#include <mutex>

namespace tfwire {
namespace {

std::atomic<uint64_t> interrupts{0};
std::atomic<void (*)(int)> pythons_handler{nullptr};

void CountInterrupt(int signal) {
  ++interrupts;
  pythons_handler.load()(signal);
}

// The start of the program or library that `address` is in.
const void* ModuleOf(const void* address) {
  Dl_info found;
  return dladdr(address, &found) != 0 ? found.dli_fbase : nullptr;
}

}  // namespace

uint64_t Interrupts() { return interrupts; }

void WatchInterrupts() {
  static const void* const python = ModuleOf(dlsym(RTLD_DEFAULT, "PyErr_SetInterrupt"));
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  struct sigaction action;
  if (python == nullptr || sigaction(SIGINT, nullptr, &action) != 0 ||
      action.sa_handler == CountInterrupt || (action.sa_flags & SA_SIGINFO) != 0 ||
      ModuleOf(reinterpret_cast<const void*>(action.sa_handler)) != python) {
    return;
  }
  pythons_handler = action.sa_handler;
  action.sa_handler = CountInterrupt;
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace tfwire

// For tfwire._interrupts.
extern "C" void tfwire_shim_watch_interrupts() { tfwire::WatchInterrupts(); }
