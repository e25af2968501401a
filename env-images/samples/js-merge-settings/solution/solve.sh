#!/bin/sh
cat > /app/merge.js <<'EOF'
const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);
const copy = (value) =>
  Array.isArray(value) ? value.map(copy) : isObject(value) ? merge({}, value) : value;

function merge(base, overrides) {
  const merged = {};
  for (const [key, value] of [...Object.entries(base), ...Object.entries(overrides)]) {
    if (key === "__proto__") continue;
    merged[key] = isObject(value) && isObject(merged[key]) ? merge(merged[key], value) : copy(value);
  }
  return merged;
}

module.exports = { merge };
EOF
