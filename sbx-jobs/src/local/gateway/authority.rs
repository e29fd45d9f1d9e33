//! A certificate authority that has signed for the jobs' names, once, and can sign nothing else.

use std::error::Error;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, CidrSubnet, DnType,
    ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, KeyPair, KeyUsagePurpose, NameConstraints,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use sbx_protocol::local::JOB_DOMAIN;
use tokio_rustls::TlsAcceptor;

pub struct Authority {
    pub pem: String,
    pub tls: TlsAcceptor,
}

impl Authority {
    /// Its key is never stored, and is gone when this returns.
    pub fn new() -> Result<Self, Box<dyn Error + Send + Sync>> {
        // With the default, P-384, a handshake costs several times as much.
        let new_key = || KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256);
        let mut root = CertificateParams::default();
        root.distinguished_name.push(DnType::CommonName, "sbx local jobs authority");
        root.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        root.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        // A kind of name that is not mentioned would be unrestricted.
        let every_address =
            [CidrSubnet::from_v4_prefix([0; 4], 0), CidrSubnet::from_v6_prefix([0; 16], 0)];
        root.name_constraints = Some(NameConstraints {
            permitted_subtrees: vec![GeneralSubtree::DnsName(JOB_DOMAIN.into())],
            excluded_subtrees: every_address.map(GeneralSubtree::IpAddress).into(),
        });
        let root = CertifiedIssuer::self_signed(root, new_key()?)?;

        let (mut jobs, key) = (CertificateParams::new([format!("*.{JOB_DOMAIN}")])?, new_key()?);
        jobs.distinguished_name.push(DnType::CommonName, "sbx local jobs");
        jobs.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 insists on it.
        jobs.use_authority_key_identifier_extension = true;
        let chain = vec![jobs.signed_by(&key, &root)?.der().clone()];

        #[allow(deprecated, reason = "this traffic never leaves the machine")]
        let tls =
            ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        Ok(Self { pem: root.pem(), tls: Arc::new(tls).into() })
    }
}
