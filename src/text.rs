//! Keeping a list in a message short.

/// The first `most` of `items`, and then how many more there are, if any.
pub fn first_few(items: impl ExactSizeIterator<Item = impl ToString>, most: usize) -> impl Iterator<Item = String> {
    let more = (items.len() > most).then(|| format!("{} more", items.len() - most));
    items.take(most).map(|item| item.to_string()).chain(more)
}
