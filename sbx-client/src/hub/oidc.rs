//! Trading a CI run's identity for a short-lived Hugging Face token (RFC 8693).

use std::time::Duration;

use reqwest::RequestBuilder;
use sbx_protocol::query::Query;
use sbx_protocol::token::Token;
use serde_json::{Value, json};

use crate::{Error, environment, transport};

const PATIENCE: Duration = Duration::from_secs(30);

pub async fn log_in(endpoint: &str, resource: &str) -> Result<Token, Error> {
    let http = transport::internet()?;
    let github = ["ACTIONS_ID_TOKEN_REQUEST_URL", "ACTIONS_ID_TOKEN_REQUEST_TOKEN"];
    let identity = match (environment::text("HF_OIDC_ID_TOKEN"), github.map(environment::text)) {
        (Some(identity), _) => identity,
        (None, [Some(url), Some(bearer)]) => {
            let audience = Query::default().with("audience", endpoint).to_string();
            let joint = if url.contains('?') { '&' } else { '?' };
            ask(http.get(format!("{url}{joint}{}", &audience[1..])).bearer_auth(bearer), "value")
                .await?
        }
        (None, _) => {
            let advice = "HF_OIDC_RESOURCE needs HF_OIDC_ID_TOKEN, or GitHub's `id-token: write`";
            return Err(Error::NoToken(advice.into()));
        }
    };
    let exchange = json!({
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
        "subject_token": identity,
        "resource": resource,
    });
    let request = http.post(format!("{endpoint}/oauth/token")).body(exchange.to_string());
    ask(request.header("content-type", "application/json"), "access_token").await.map(Token::new)
}

async fn ask(request: RequestBuilder, field: &str) -> Result<String, Error> {
    let failed = |cause: String| Error::NoToken(format!("the OIDC login failed: {cause}"));
    let answer = async {
        let response = request.timeout(PATIENCE).send().await?;
        Ok::<_, reqwest::Error>((response.status(), response.bytes().await?))
    };
    let (status, body) = answer.await.map_err(|error| failed(sbx_io::root_cause(&error)))?;
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    let refusal = || failed(format!("{} ({status})", body["error"].as_str().unwrap_or("no token")));
    body[field].as_str().map(Into::into).ok_or_else(refusal)
}
