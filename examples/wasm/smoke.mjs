// cargo build --target wasm32-unknown-unknown
// node smoke.mjs target/wasm32-unknown-unknown/debug/wasm.wasm

import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";

const starts = [];
const outputs = [];
let woken = true;

const host = {
  wake: () => (woken = true),
  started: (job, atMs) => (starts[job] = atMs),
  finished: (output) => outputs.push(output),
};
const { instance } = await WebAssembly.instantiate(await readFile(process.argv[2]), { host });
const { advance, poll } = instance.exports;

// The task is polled only when it has been woken, so a lost wake-up shows.
let now = 0;
for (let done = false; !done; ) {
  if (woken) {
    woken = false;
    done = poll();
  } else {
    assert.ok(++now < 10_000, "the task hangs");
    advance(1);
  }
}

// Job 1 waits for the rate, job 2 for a slot, and job 3 for the semaphore.
assert.deepEqual(starts, [0, 100, 350, 650]);
assert.deepEqual(outputs, [0, 1, 4, 9]);
console.log(`wasm32: jobs started at ${starts.join(", ")} ms`);
