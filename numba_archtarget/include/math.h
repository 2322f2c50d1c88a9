// NVRTC has the math functions built in.
