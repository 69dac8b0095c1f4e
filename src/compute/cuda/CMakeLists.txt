# The device for NVIDIA's GPUs, in a library that is loaded only when one is asked for.
file(GLOB sources CONFIGURE_DEPENDS *.cu)
add_library(moiety_cuda MODULE ${sources})
target_link_libraries(moiety_cuda PRIVATE CUDA::cublasLt)
target_link_options(moiety_cuda PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
# A multiply and an add fuse only where the source says so, as on the CPU.
target_compile_options(moiety_cuda PRIVATE --extended-lambda --fmad=false -Xptxas=--warn-on-spills)
if(MOIETY_WERROR)
  target_compile_options(moiety_cuda PRIVATE --Werror=all-warnings -Xptxas=--warning-as-error)
endif()
# clang-tidy reads these sources as the emulation compiles them.
set_target_properties(moiety_cuda PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
install_gpu_library(moiety_cuda)
