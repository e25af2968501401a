function merge(base, overrides) {
  for (const key in overrides) {
    const value = overrides[key];
    base[key] = typeof value === "object" ? merge(base[key] || {}, value) : value;
  }
  return base;
}

module.exports = { merge };
