//! Reads the certificates for an https endpoint.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

use super::Settings;

pub fn config(settings: &Settings) -> Result<TlsConfig> {
    #[expect(
        deprecated,
        reason = "the other provider, for post-quantum keys, takes minutes to build"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let roots = match &settings.certificate {
        Some(file) => certificates(file)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    ensure!(
        !roots.is_empty(),
        "this system trusts no authority; install ca-certificates, or set otlp_certificate"
    );
    let identity = settings.identity.as_ref().map(|(certificate, key)| {
        let (chain, cannot_use) = (certificates(certificate)?, || {
            format!("cannot use {key:?} as the key of {certificate:?}")
        });
        let pem = std::fs::read(key).with_context(cannot_use)?;
        // The HTTP client would panic at a key that does not fit.
        let parsed = PrivateKeyDer::from_pem_slice(&pem).ok().with_context(cannot_use)?;
        CertifiedKey::from_der(chain.clone(), parsed, &provider).with_context(cannot_use)?;
        anyhow::Ok(ClientCert::new_with_certs(&converted(&chain), PrivateKey::from_pem(&pem)?))
    });
    let identity = identity.transpose()?;
    let config = TlsConfig::builder().root_certs(RootCerts::new_with_certs(&converted(&roots)));
    Ok(config.client_cert(identity).unversioned_rustls_crypto_provider(provider).build())
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all: Vec<_> = (CertificateDer::pem_file_iter(file).and_then(Iterator::collect))
        .with_context(|| format!("cannot read {file:?}"))?;
    ensure!(!all.is_empty(), "{file:?} holds no certificate in PEM form");
    Ok(all)
}

fn converted(all: &[CertificateDer]) -> Vec<Certificate<'static>> {
    all.iter().map(|it| Certificate::from_der(it).to_owned()).collect()
}
