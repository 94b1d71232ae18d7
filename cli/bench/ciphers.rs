//! `bench ciphers`: every suite and kernel on one core, beside OpenSSL.

use std::io;
use std::process::Command;
use std::time::Duration;

use cenote_store::measure_ciphers;

use super::measure;
use super::report::{Figure, Report};
use crate::table::Style;

const RECORD_BYTES: u32 = 128 << 10;
const COMPARED: [&str; 2] = ["aes-256-ccm", "aes-256-gcm"];

/// The bytes per second in the result line of `openssl speed -mr`, such as `+F:25:AES-256-CCM:7.6e8`.
fn parse_speed(output: &str) -> Option<f64> {
    output.lines().find(|line| line.starts_with("+F:"))?.rsplit(':').next()?.trim().parse().ok()
}

/// OpenSSL's rate of encryption, by the wall clock as ours is.
fn openssl_speed(cipher: &str) -> io::Result<f64> {
    let mut command = Command::new("openssl");
    command.args([
        "speed",
        "-mr",
        "-elapsed",
        "-seconds",
        "1",
        "-bytes",
        &RECORD_BYTES.to_string(),
        "-evp",
        cipher,
    ]);
    parse_speed(&measure::output(&mut command)?).ok_or_else(|| io::Error::other("openssl printed no speed"))
}

pub fn run(time_per_case: Duration, style: Style) -> io::Result<Report> {
    super::note(
        style,
        "One core, batches of 128 KiB records, in MB/s. Pools use the kernels that are SELECTED.",
    );
    let speeds = measure_ciphers(time_per_case);
    let openssl = COMPARED.into_iter().map(|cipher| Ok((cipher, openssl_speed(cipher)?)));
    let openssl = openssl.collect::<io::Result<Vec<_>>>();
    super::note(
        style,
        &match &openssl {
            Ok(_) => "The ratios are over the rate at which `openssl speed -evp` encrypts.\n".into(),
            Err(error) => format!("There is no comparison with OpenSSL: {error}\n"),
        },
    );
    let openssl = openssl.unwrap_or_default();

    let mut report =
        Report::new(&["cipher", "kernel", "selected", "seal", "open", "seal_vs_openssl", "open_vs_openssl"]);
    for suite in speeds.chunk_by(|a, b| a.cipher == b.cipher) {
        let cipher = suite[0].cipher.name();
        let baseline = openssl.iter().find(|(name, _)| *name == cipher).map(|&(_, rate)| rate);
        let ratio = |rate: f64| baseline.map_or(Figure::Absent, |baseline| Figure::Ratio(rate / baseline));
        for speed in suite {
            let (seal, open) = (speed.seal_bytes_per_second, speed.open_bytes_per_second);
            let selected = if speed.selected { "yes" } else { "no" };
            report.push([
                cipher.into(),
                speed.kernel.into(),
                selected.into(),
                Figure::Rate(seal),
                Figure::Rate(open),
                ratio(seal),
                ratio(open),
            ]);
        }
        if let Some(rate) = baseline {
            report.push([
                cipher.into(),
                "(openssl)".into(),
                Figure::Absent,
                Figure::Rate(rate),
                Figure::Absent,
                ratio(rate),
                Figure::Absent,
            ]);
        }
    }
    Ok(report)
}
