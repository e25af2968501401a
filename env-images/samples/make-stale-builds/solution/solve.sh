#!/bin/sh
cd /app
sed -i 's/^all: clean price/CFLAGS += -MMD\n\nall: price/' Makefile
printf '\n-include $(wildcard *.d)\n' >> Makefile
