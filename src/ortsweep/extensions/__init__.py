"""Building and caching C++ and CUDA libraries."""
