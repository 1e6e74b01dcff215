//! What the `flash-log-*` programs log: an option, two errors and a pool's figures.

use core::hint::black_box;

use cortex_m_semihosting::debug;
use permit_pool::{Denial, Pool, PoolError, Quota, Stats};

static POOL: Pool = Pool::new(1);

/// Hands the values to `log`, and ends QEMU.
pub fn run(log: impl FnOnce(Quota, Option<PoolError>, Option<Denial>, Stats)) -> ! {
    let pool = black_box(&POOL);
    let _running = pool.try_reserve();
    let (quota, error, denial, stats) = black_box((
        Quota::per_second(5),
        pool.job().weight(3).try_reserve().err(),
        pool.try_admit().err(),
        pool.stats(),
    ));
    log(quota, error, denial, stats);
    debug::exit(debug::EXIT_SUCCESS);
    unreachable!("QEMU has ended")
}
