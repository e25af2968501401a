//! Reads the reward files that a verifier writes, by Harbor's rules.

use std::collections::BTreeMap;

use serde_json::Value;

const MAX_SHOWN: usize = 80;

#[derive(Debug, PartialEq)]
pub struct Rewards {
    pub reward: f64,
    pub parts: BTreeMap<String, f64>,
}

/// One finite number.
pub fn text(file: &[u8]) -> Result<Rewards, String> {
    let text = String::from_utf8_lossy(without_bom(file));
    match text.trim().parse::<f64>() {
        Ok(reward) if reward.is_finite() => Ok(Rewards { reward, parts: BTreeMap::new() }),
        _ => Err(format!("{:?} is not a finite number", shown(text.trim()))),
    }
}

/// An object of finite numbers. The reward is the one named `reward`, or else their mean.
pub fn json(file: &[u8]) -> Result<Rewards, String> {
    let named = match serde_json::from_slice(without_bom(file)) {
        Ok(Value::Object(named)) if !named.is_empty() => named,
        Ok(Value::Number(_)) => return text(file),
        Ok(_) => return Err("it should be an object of one or more numbers".into()),
        Err(error) => return Err(format!("it is not JSON with finite numbers: {error}")),
    };
    let part = |(name, value): (String, Value)| {
        let number = value.as_f64().or(value.as_bool().map(f64::from));
        let number = number.ok_or_else(|| format!("{:?} is not a number", shown(&name)))?;
        Ok((name, number))
    };
    let parts: BTreeMap<_, _> = named.into_iter().map(part).collect::<Result<_, String>>()?;
    let mean = || parts.values().sum::<f64>() / parts.len() as f64;
    match parts.get("reward").copied().unwrap_or_else(mean) {
        reward if reward.is_finite() => Ok(Rewards { reward, parts }),
        _ => Err("the mean of its numbers is not finite".into()),
    }
}

fn without_bom(file: &[u8]) -> &[u8] {
    file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file)
}

fn shown(text: &str) -> String {
    text.chars().take(MAX_SHOWN).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_reward_is_one_finite_number() {
        for (file, reward) in [("1\n", 1.0), ("\u{feff} -.5\r\n", -0.5), ("1e-1", 0.1)] {
            assert_eq!(text(file.as_bytes()).unwrap().reward, reward);
        }
        for file in ["", "nan", "inf", "1e999", "passed", "1\n1\n", "1\0"] {
            assert!(text(file.as_bytes()).is_err(), "{file}");
        }
    }

    #[test]
    fn a_json_reward_is_the_part_so_named_or_else_the_mean() {
        for (file, reward, parts) in [
            (r#"{"reward": 0.25, "seconds": 30}"#, 0.25, 2),
            (r#"{"a": true, "b": 0, "c": 0.5}"#, 0.5, 3),
            ("0.75", 0.75, 0),
        ] {
            let rewards = json(file.as_bytes()).unwrap();
            assert_eq!((rewards.reward, rewards.parts.len()), (reward, parts));
        }
        let huge = r#"{"a": 1.7e308, "b": 1.7e308}"#;
        for file in ["", "{}", "[1]", r#"{"a": "1"}"#, r#"{"a": NaN}"#, r#"{"a": 1e999}"#, huge] {
            assert!(json(file.as_bytes()).is_err(), "{file}");
        }
    }
}
