//! Gives git a URL's credentials through its environment, since every user of the machine can read its arguments.

use crate::exec::Environment;
use crate::model::secrets::{self, Login};

/// A credential helper. `printf` is built into the shell, so this starts no program with the password either.
///
/// Without a password, the user's own helpers are asked for one. If they have none, the name is a token.
const HELPER: &str = r#"!f() {
  test "$1" = get || return 0
  if test -z "${KILN_GIT_PASSWORD+set}"; then
    { printf 'username=%s\n' "$KILN_GIT_USER"; cat; } |
      GIT_CONFIG_COUNT=$KILN_GIT_OWN_SETTINGS git credential fill 2>/dev/null && return 0
  fi
  printf 'username=%s\npassword=%s\n' "$KILN_GIT_USER" "${KILN_GIT_PASSWORD-}"
}; f"#;

/// Makes git reach `address` when it is given [`secrets::public_address`] of it.
pub(super) fn log_in(address: &str, environment: &mut Environment) {
    let public = secrets::public_address(address);
    if public == address {
        return;
    }
    let (bare, login) = secrets::split_login(address);
    let origin = url::Url::parse(&bare).ok().map(|url| url.origin()).filter(url::Origin::is_tuple);
    let Some((origin, Login { user, password })) = origin.zip(login) else {
        return configure(environment, &format!("url.{address}.insteadOf"), &public);
    };
    environment.set("KILN_GIT_OWN_SETTINGS", count(environment).to_string());
    environment.set("KILN_GIT_USER", user);
    password.into_iter().for_each(|password| environment.set("KILN_GIT_PASSWORD", password));
    // Even if the two are equal: a rule of the user's for the bare URL was never meant for one with a login.
    configure(environment, &format!("url.{bare}.insteadOf"), &public);
    // The empty value drops the user's helpers, which would answer first, and would store the secret.
    for helper in ["", HELPER] {
        configure(environment, &format!("credential.{}.helper", origin.ascii_serialization()), helper);
    }
}

fn count(environment: &Environment) -> u32 {
    environment.get("GIT_CONFIG_COUNT").and_then(|count| count.to_str()?.parse().ok()).unwrap_or(0)
}

/// Adds a setting after those that the caller's environment has.
fn configure(environment: &mut Environment, name: &str, value: &str) {
    let count = count(environment);
    environment.set(format!("GIT_CONFIG_KEY_{count}"), name);
    environment.set(format!("GIT_CONFIG_VALUE_{count}"), value);
    environment.set("GIT_CONFIG_COUNT", count.saturating_add(1).to_string());
}
