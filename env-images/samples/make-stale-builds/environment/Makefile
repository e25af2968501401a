all: clean price

price: main.o tax.o
	$(CC) -o price main.o tax.o

clean:
	rm -f price *.o
