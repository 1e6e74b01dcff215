// A worker of processes.rs, on a limiter from npm: node peers.mjs NAME PORT
import { once } from "node:events";
import { setImmediate as yieldOnce, setTimeout as sleep } from "node:timers/promises";
import Bottleneck from "bottleneck";
import Redis from "ioredis";
import { Semaphore } from "redis-semaphore";

const [LIMIT, CALLERS, LENGTH] = [64, 16, 3000];
const [name, port] = process.argv.slice(2);
const address = { host: "127.0.0.1", port: Number(port) };

let run;
if (name === "bottleneck") {
    const options = { id: "bench", maxConcurrent: LIMIT, datastore: "ioredis", clientOptions: address, Redis };
    const limiter = new Bottleneck(options);
    await limiter.ready();
    run = (job) => limiter.schedule(job);
} else {
    const client = new Redis(address);
    await client.ping();
    run = async (job) => {
        const semaphore = new Semaphore(client, "bench", LIMIT);
        await semaphore.acquire();
        await job();
        await semaphore.release();
    };
}
console.log("ready");
await once(process.stdin, "data");

let jobs = 0;
const caller = async () => {
    for (;;) {
        await run(() => yieldOnce());
        jobs += 1;
    }
};
await Promise.race([sleep(LENGTH), ...Array.from({ length: CALLERS }, caller)]);
process.stdout.write(`${jobs}\n`, () => process.exit());
