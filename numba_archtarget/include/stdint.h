// NVRTC has no host library. This folder gives the few headers that device code commonly includes.
#pragma once
#include <cuda/std/cstdint>
