//! Looking up names in a static executable.

/// Keeps a static glibc to the sources that it has built in, as Go's resolver does.
///
/// Static glibc loads the modules that the node's `nsswitch.conf` names, such as `myhostname` and `sss`. The modules belong to
/// the node's own glibc, and crash the process. A dynamically linked executable is left as it is.
pub fn use_built_in_name_services() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        use std::ffi::{c_char, c_int};

        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
        }
        static CONFIGURED: std::sync::Once = std::sync::Once::new();
        // The user's entry is read for the home directory, where HOME is unset.
        let databases = [(c"hosts", c"files dns"), (c"passwd", c"files")];
        CONFIGURED.call_once(|| {
            for (database, sources) in databases {
                // SAFETY: both are C strings, and no lookup has begun.
                unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
            }
        });
    }
}
