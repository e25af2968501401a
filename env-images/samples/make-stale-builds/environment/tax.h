int with_tax(int cents);
