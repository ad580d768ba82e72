#pragma once

#include <functional>

namespace tfwire {

// Runs `work` on another thread, because the endpoint's own must not be held up.
void Offload(std::function<void()> work);

}  // namespace tfwire
