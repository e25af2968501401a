#!/bin/sh
cat > /app/owed.sql <<'EOF'
WITH paid AS (SELECT invoice_id, SUM(cents) AS cents FROM payments GROUP BY invoice_id)
SELECT name, SUM(invoices.cents - COALESCE(paid.cents, 0)) AS owed
FROM customers
JOIN invoices ON customer_id = customers.id AND voided_on IS NULL
LEFT JOIN paid ON invoice_id = invoices.id
GROUP BY customers.id
HAVING owed > 0
ORDER BY owed DESC, name;
EOF
