//! AWS's credential chain, and SigV4 for its catalogs.

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsAuthorizer, AwsCredentialProvider};

use crate::config::{Access, Properties};
use crate::error::{Error, ErrorKind, Result, with_causes};

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// A value of the current profile in `~/.aws/credentials` or `~/.aws/config`.
fn profile_value(key: &str) -> Option<String> {
    let profile = variable("AWS_PROFILE").unwrap_or_else(|| "default".into());
    [("AWS_SHARED_CREDENTIALS_FILE", "credentials"), ("AWS_CONFIG_FILE", "config")].iter().find_map(|(name, file)| {
        let path = variable(name).map(Into::into).or_else(|| Some(std::env::home_dir()?.join(".aws").join(file)))?;
        let text = std::fs::read_to_string(path).ok()?;
        let mut lines = text
            .lines()
            .map(str::trim)
            .skip_while(|line| *line != format!("[{profile}]") && *line != format!("[profile {profile}]"));
        lines.next();
        let mut pairs = lines.take_while(|line| !line.starts_with('[')).filter_map(|line| line.split_once('='));
        pairs.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim().to_owned())
    })
}

/// The first of `<service>.<name>` among `services` that is set.
fn setting(properties: &Properties, services: &[&str], name: &str) -> Option<String> {
    services.iter().chain(&["client"]).find_map(|service| properties.get(&format!("{service}.{name}")).cloned())
}

pub fn region(properties: &Properties, services: &[&str]) -> String {
    let configured =
        setting(properties, services, "signing-region").or_else(|| setting(properties, services, "region"));
    configured
        .or_else(|| variable("AWS_REGION"))
        .or_else(|| variable("AWS_DEFAULT_REGION"))
        .or_else(|| profile_value("region"))
        .unwrap_or_else(|| "us-east-1".into())
}

/// In order: the settings, the environment, a profile's keys, then a web identity, container or instance role.
pub fn with_credentials(
    mut builder: AmazonS3Builder,
    properties: &Properties,
    services: &[&str],
    access: &Access,
) -> Result<AmazonS3Builder> {
    const KEYS: [AmazonS3ConfigKey; 3] =
        [AmazonS3ConfigKey::AccessKeyId, AmazonS3ConfigKey::SecretAccessKey, AmazonS3ConfigKey::Token];
    let names = ["access-key-id", "secret-access-key", "session-token"];
    let standard = |name: &str| format!("aws_{}", name.replace('-', "_"));
    let mut configured = services.iter().map(|service| names.map(|name| setting(properties, &[service], name)));
    let own_identity = access.check_identity("AWS_*");
    let ambient = own_identity.is_ok().then(|| {
        [names.map(|name| variable(&standard(name).to_uppercase())), names.map(|name| profile_value(&standard(name)))]
    });
    let ambient = ambient.into_iter().flatten();
    // Another service's keys come last: they may be for a store that is not AWS.
    if let Some(values) =
        configured.next().into_iter().chain(ambient).chain(configured).find(|values| values[0].is_some())
    {
        return Ok(KEYS
            .into_iter()
            .zip(values)
            .filter_map(|(key, value)| Some((key, value?)))
            .fold(builder, |builder, (key, value)| builder.with_config(key, value)));
    }
    own_identity.map_err(Error::bad_setting)?;
    let roles = [
        "WEB_IDENTITY_TOKEN_FILE",
        "CONTAINER_CREDENTIALS_RELATIVE_URI",
        "CONTAINER_CREDENTIALS_FULL_URI",
        "CONTAINER_AUTHORIZATION_TOKEN_FILE",
        "ROLE_ARN",
        "ROLE_SESSION_NAME",
        "ENDPOINT_URL_STS",
    ];
    let mut has_role = false;
    for name in roles.map(|name| format!("AWS_{name}")) {
        if let (Some(value), Ok(key)) = (variable(&name), name.to_lowercase().parse()) {
            builder = builder.with_config(key, value);
            has_role = true;
        }
    }
    if !has_role && variable("AWS_EC2_METADATA_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        let service = services[0];
        return Err(Error::bad_setting(format!(
            "no AWS credentials: set {service}.access-key-id and {service}.secret-access-key in `catalog.properties`, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )));
    }
    Ok(builder)
}

pub struct AwsSigner {
    credentials: AwsCredentialProvider,
    service: String,
    pub region: String,
}

impl AwsSigner {
    /// `prefix` is that of the properties that hold this client's own credentials and region.
    pub fn new(properties: &Properties, prefix: &str, service: &str, access: &Access) -> Result<Self> {
        let region = region(properties, &[prefix, "s3"]);
        // object_store exposes its credential chain only through a bucket's client. This bucket is never contacted.
        let builder = with_credentials(
            AmazonS3Builder::new().with_bucket_name("unused").with_region(&region),
            properties,
            &[prefix, "s3"],
            access,
        )?;
        Ok(Self {
            credentials: builder.build().map_err(Error::bad_setting)?.credentials().clone(),
            service: service.to_owned(),
            region,
        })
    }

    pub async fn sign(&self, request: &mut reqwest::Request) -> Result<()> {
        let credential =
            self.credentials.get_credential().await.map_err(|error| {
                Error::new(ErrorKind::Denied, format!("no AWS credentials: {}", with_causes(&error)))
            })?;
        let body = request.body().and_then(reqwest::Body::as_bytes).unwrap_or_default().to_vec();
        let mut copy = http::Request::builder()
            .method(request.method())
            .uri(request.url().as_str())
            .body(body.into())
            .map_err(Error::bad_setting)?;
        if [&credential.key_id]
            .into_iter()
            .chain(&credential.token)
            .any(|part| http::HeaderValue::from_str(part).is_err())
        {
            return Err(Error::bad_setting("the AWS access key or session token holds a line break"));
        }
        *copy.headers_mut() = request.headers().clone();
        AwsAuthorizer::new(&credential, &self.service, &self.region).authorize(&mut copy, None);
        *request.headers_mut() = copy.headers().clone();
        Ok(())
    }
}
