# Make targets of the optimizer package. The Makefile includes this file.
