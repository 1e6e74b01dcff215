// A worker of processes.rs, on a limiter from npm: node peers.mjs NAME PORT [--keys COUNT]
import { once } from "node:events";
import { setImmediate as yieldOnce, setTimeout as sleep } from "node:timers/promises";
import Bottleneck from "bottleneck";
import Redis from "ioredis";
import { RateLimiterRedis } from "rate-limiter-flexible";
import { Semaphore } from "redis-semaphore";

const [LIMIT, PER_KEY, CALLERS, LENGTH] = [64, 16, 16, 3000];
const [name, port, , keys] = process.argv.slice(2);
const address = { host: "127.0.0.1", port: Number(port) };

const anyKey = () => String(Math.floor(Math.random() * keys));

let run;
if (name === "rate-limiter-flexible") {
    // It has no limit on jobs at once, so this is a rate that never binds: one call a job.
    const storeClient = new Redis(address);
    await storeClient.ping();
    const limiter = new RateLimiterRedis({ storeClient, points: 1e9, duration: 10 });
    run = (job) => limiter.consume(anyKey()).then(job);
} else if (name === "bottleneck" && keys) {
    const options = { id: "bench", maxConcurrent: PER_KEY, datastore: "ioredis", clientOptions: address, Redis };
    const group = new Bottleneck.Group(options);
    await group.key("first").ready();
    run = (job) => group.key(anyKey()).schedule(job);
} else if (name === "bottleneck") {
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
