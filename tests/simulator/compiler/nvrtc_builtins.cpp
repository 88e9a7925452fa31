/* Stands in for the built-ins of NVRTC, which only have to load. The real ones are in ../device. */
