//! The panic for a number out of range, usable in `const fn`, where `panic!` cannot format one.

/// Panics unless `min <= value <= max`, naming all three and `what` the value is.
#[inline]
#[track_caller]
pub(crate) const fn check(what: &str, value: usize, min: usize, max: usize) {
    if value < min || value > max {
        out_of_range(what, value, min, max);
    }
}

#[cold]
#[track_caller]
const fn out_of_range(what: &str, value: usize, min: usize, max: usize) -> ! {
    let mut message = Message {
        bytes: [0; 160],
        len: 0,
    };
    message.text(what);
    message.text(" must be from ");
    message.number(min);
    message.text(" to ");
    message.number(max);
    message.text(", but is ");
    message.number(value);
    match core::str::from_utf8(message.bytes.split_at(message.len).0) {
        Ok(message) => panic!("{}", message),
        Err(_) => panic!("{}", what),
    }
}

struct Message {
    bytes: [u8; 160],
    len: usize,
}

impl Message {
    const fn byte(&mut self, byte: u8) {
        self.bytes[self.len] = byte;
        self.len += 1;
    }

    const fn text(&mut self, text: &str) {
        let mut rest = text.as_bytes();
        while let [first, tail @ ..] = rest {
            self.byte(*first);
            rest = tail;
        }
    }

    const fn number(&mut self, number: usize) {
        if number >= 10 {
            self.number(number / 10);
        }
        self.byte(b'0' + (number % 10) as u8);
    }
}
