# kernels.o is compiled for $target on $triple.
# On any other platform, name a cross-compiler: make CC=...

CFLAGS = -std=c99 -O2 -Wall
LDLIBS = -lm

main: main.c model.c model.h plan.h kernels.o
	$$(CC) $$(CFLAGS) $$(LDFLAGS) -o $$@ main.c model.c kernels.o $$(LDLIBS)

clean:
	rm -f main

.PHONY: clean
