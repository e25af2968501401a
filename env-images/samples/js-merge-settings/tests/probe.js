const { merge } = require("/app/merge.js");
const show = (value) => console.log(JSON.stringify(value));

const base = { db: { host: "a", port: 1 }, tags: [1, 2], log: { level: 3 }, keep: { n: 1 } };
const merged = merge(base, { db: { port: 2 }, tags: [9], log: null });
show(merged);
merged.keep.n = 2;
show(base);
show([merge({}, JSON.parse('{"__proto__": {"admin": true}, "x": 1}')), {}.admin]);
