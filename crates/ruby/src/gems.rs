//! Tells from its file whose code a method is.

use beamsight_profile::{Frame, Package, Tier};

pub(crate) fn package_of(frame: &Frame) -> Option<Package> {
    let platform = || Package::new("Ruby", Tier::Platform);
    // A method in C has no file.
    let Some(path) = frame.location.as_ref().map(|location| &*location.file) else { return Some(platform()) };
    Some(match (path.rsplit_once("/gems/"), path.split_once("/vendor_ruby/")) {
        (Some((_, rest)), _) | (_, Some((_, rest))) => {
            // A gem's folder ends in its version, or in a commit.
            let folder = rest.split(['/', '.']).next()?;
            let name = folder.split('-').take_while(|part| !part.starts_with(|first: char| first.is_ascii_digit()));
            Package::new(&Vec::from_iter(name).join("-"), Tier::Library)
        }
        _ if path.starts_with("<internal:") || path.contains("/lib/ruby/") => platform(),
        _ => Package::new("application", Tier::Own),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_profile::{Kind, Location};

    #[test]
    fn a_path_tells_the_application_from_gems_and_from_the_standard_library() {
        for (file, name, tier) in [
            ("/srv/shop/app/cart.rb", "application", Tier::Own),
            ("/usr/lib/ruby/gems/3.3.0/gems/rack-test-2.1.0/lib/rack/test.rb", "rack-test", Tier::Library),
            ("/usr/lib/ruby/vendor_ruby/puma/server.rb", "puma", Tier::Library),
            ("/usr/lib/ruby/3.1.0/set.rb", "Ruby", Tier::Platform),
            ("<internal:kernel>", "Ruby", Tier::Platform),
        ] {
            let frame =
                Frame { location: Some(Location { file: file.into(), line: 1 }), ..Frame::named(Kind::Native, "f") };
            assert_eq!(package_of(&frame), Some(Package::new(name, tier)));
        }
    }
}
