//! Authenticates the peer of a TLS link: it must hold the key that its offer named.
//!
//! Offers are sealed with the job's secret, so there is no certificate to issue, store or renew.

use std::net::Ipv4Addr;
use std::sync::Arc;

use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, Connection, DigitallySignedStruct, DistinguishedName,
    Error, ServerConfig, ServerConnection, SignatureScheme, version,
};
use tfwire_api::Side;

/// One endpoint's key pair, which lives only in its memory.
#[derive(Clone)]
pub(crate) struct Identity {
    provider: Arc<CryptoProvider>,
    key: Arc<CertifiedKey>,
}

impl Identity {
    pub(crate) fn generate() -> Result<Self, Error> {
        #[allow(
            deprecated,
            reason = "its successor, aws-lc, takes minutes to build; ring lacks only post-quantum keys"
        )]
        let provider = Arc::new(crypto::ring::default_provider());
        let pair =
            Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).or(Err(Error::FailedToGetRandomBytes))?;
        let private = PrivatePkcs8KeyDer::from(pair.as_ref().to_vec());
        let key = provider.key_provider.load_private_key(private.into())?;
        let public = key.public_key().ok_or_else(|| Error::General("the key has no public half".into()))?;
        Ok(Self { provider, key: Arc::new(CertifiedKey::new(vec![public.to_vec().into()], key)) })
    }

    pub(crate) fn public_key(&self) -> &[u8] {
        &self.key.cert[0]
    }

    /// Starts a TLS 1.3 connection that only the holder of `their_key` can complete.
    pub(crate) fn connect(&self, side: Side, their_key: &[u8]) -> Result<Connection, Error> {
        let verifier = Arc::new(PinnedKey { key: their_key.to_vec(), provider: self.provider.clone() });
        if side == Side::Listener {
            let mut config = ServerConfig::builder_with_provider(self.provider.clone())
                .with_protocol_versions(&[&version::TLS13])?
                .with_client_cert_verifier(verifier)
                .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(self.key.clone())));
            config.send_tls13_tickets = 0;
            return Ok(ServerConnection::new(Arc::new(config))?.into());
        }
        let mut config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(verifier)
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(self.key.clone())));
        config.resumption = Resumption::disabled();
        // The name is neither sent nor checked.
        Ok(ClientConnection::new(Arc::new(config), ServerName::from(Ipv4Addr::UNSPECIFIED))?.into())
    }
}

/// Accepts one raw public key (RFC 7250).
#[derive(Debug)]
struct PinnedKey {
    key: Vec<u8>,
    provider: Arc<CryptoProvider>,
}

impl PinnedKey {
    fn check(&self, shown: &CertificateDer<'_>) -> Result<(), Error> {
        if **shown == *self.key { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }
}

/// The methods that are the same in the client's and the server's verifier.
macro_rules! signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(Error::General("TLS 1.2 is not supported".into()))
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &self.provider.signature_verification_algorithms;
            crypto::verify_tls13_signature_with_raw_key(message, &self.key[..].into(), signature, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for PinnedKey {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(shown).map(|()| ServerCertVerified::assertion())
    }

    signatures!();
}

impl ClientCertVerifier for PinnedKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(shown).map(|()| ClientCertVerified::assertion())
    }

    signatures!();
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shake_hands(mut ends: [Connection; 2]) -> Result<(), Error> {
        while ends.iter().any(|end| end.is_handshaking()) {
            let mut wire = Vec::new();
            ends[0].write_tls(&mut wire).unwrap();
            ends[1].read_tls(&mut &wire[..]).unwrap();
            ends[1].process_new_packets()?;
            ends.reverse();
        }
        Ok(())
    }

    #[test]
    fn each_side_accepts_only_the_key_that_it_was_offered() {
        let [dialer, listener, stranger] = [(); 3].map(|()| Identity::generate().unwrap());
        // An identity that presents a public key without holding its private key.
        let posing_as = |victim: &Identity| Identity {
            key: Arc::new(CertifiedKey::new(victim.key.cert.clone(), stranger.key.key.clone())),
            ..stranger.clone()
        };
        let connect = |dialing: &Identity, listening: &Identity| {
            shake_hands([
                dialing.connect(Side::Dialer, listener.public_key())?,
                listening.connect(Side::Listener, dialer.public_key())?,
            ])
        };
        assert_eq!(connect(&dialer, &listener), Ok(()));
        assert!(connect(&stranger, &listener).is_err() && connect(&posing_as(&dialer), &listener).is_err());
        assert!(connect(&dialer, &stranger).is_err() && connect(&dialer, &posing_as(&listener)).is_err());
    }
}
