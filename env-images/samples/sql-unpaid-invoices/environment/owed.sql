SELECT name, SUM(invoices.cents) - SUM(payments.cents) AS owed
FROM customers
JOIN invoices ON customer_id = customers.id
JOIN payments ON invoice_id = invoices.id
GROUP BY name
ORDER BY owed DESC;
