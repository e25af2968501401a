CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT NOT NULL);
CREATE TABLE invoices (
    id INTEGER PRIMARY KEY,
    customer_id INTEGER NOT NULL REFERENCES customers,
    cents INTEGER NOT NULL,
    voided_on TEXT
);
CREATE TABLE payments (invoice_id INTEGER NOT NULL REFERENCES invoices, cents INTEGER NOT NULL);
