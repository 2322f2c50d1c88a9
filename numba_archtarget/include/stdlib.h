// NVRTC has malloc and free built in. <cuda.h> includes this header.
