"""Models as llama.cpp's converter writes them."""
