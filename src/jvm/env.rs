//! The few JNI functions that the bridge uses, called through the `jni` crate's table of them.
//!
//! The crate's own environment costs several times a bare call, which rules it out for arrays and exceptions. Nor does
//! it suit the rest. It cannot attach a thread as a daemon, so a callback, or the drop of one of its global references,
//! could keep the JVM from exiting. And it replaces half a surrogate pair in a string, where a name has to be refused,
//! or two names could become one.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use jni::sys::{self, JNI_OK, JNI_VERSION_1_8, jobject, jvalue};

use crate::error::{Result, ensure, err};

static VM: AtomicPtr<sys::JavaVM> = AtomicPtr::new(std::ptr::null_mut());

#[unsafe(no_mangle)]
extern "system" fn JNI_OnLoad(vm: *mut sys::JavaVM, _: *mut c_void) -> i32 {
    VM.store(vm, Relaxed);
    super::events::forward_logs();
    JNI_VERSION_1_8
}

/// The calling thread's JNI environment. It is not kept past the call that it came with.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Env(*mut sys::JNIEnv);

/// A reference that is valid for the current call, or null. The Java declaration vouches for its class.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Object(jobject);

/// A reference that any thread may use, until dropped.
pub(super) struct Global(Object);

// SAFETY: JNI's global references are valid on every thread.
unsafe impl Send for Global {}
// SAFETY: as above, and the reference never changes.
unsafe impl Sync for Global {}

/// Calls a function of the environment's table.
macro_rules! jni {
    ($env:expr, $version:ident.$function:ident $(, $arg:expr)*) => {
        ((**$env.0).$version.$function)($env.0 $(, $arg)*)
    };
}

impl Object {
    pub const NULL: Object = Object(std::ptr::null_mut());

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn value(self) -> jvalue {
        jvalue { l: self.0 }
    }
}

impl Global {
    pub fn get(&self) -> Object {
        self.0
    }
}

impl Drop for Global {
    fn drop(&mut self) {
        // SAFETY: the reference is this value's own, and deleting is allowed with an exception pending.
        let delete = |env: Env| unsafe { jni!(env, v1_1.DeleteGlobalRef, self.0.0) };
        match Env::current() {
            Some(env) => delete(env),
            None => drop(Env::attached(|env| {
                delete(env);
                Ok(())
            })),
        }
    }
}

/// The element of a primitive array.
pub(super) trait Primitive: bytemuck::Pod {
    const NAME: &'static str;
    fn new_array(env: Env, length: i32) -> Object;
    fn get_region(env: Env, array: Object, start: i32, into: &mut [Self]);
    fn set_region(env: Env, array: Object, start: i32, from: &[Self]);
}

macro_rules! primitives {
    ($($type:ty: $name:literal $new:ident $get:ident $set:ident,)+) => {$(
        impl Primitive for $type {
            const NAME: &'static str = $name;

            fn new_array(env: Env, length: i32) -> Object {
                // SAFETY: the environment is this thread's.
                Object(unsafe { jni!(env, v1_1.$new, length) })
            }

            fn get_region(env: Env, array: Object, start: i32, into: &mut [Self]) {
                // SAFETY: the array is of this type, the JVM checks its bounds, and the slice has the room.
                unsafe { jni!(env, v1_1.$get, array.0, start, into.len() as i32, into.as_mut_ptr().cast()) }
            }

            fn set_region(env: Env, array: Object, start: i32, from: &[Self]) {
                // SAFETY: as for `get_region`.
                unsafe { jni!(env, v1_1.$set, array.0, start, from.len() as i32, from.as_ptr().cast()) }
            }
        }
    )+};
}

primitives! {
    u8: "byte" NewByteArray GetByteArrayRegion SetByteArrayRegion,
    i16: "short" NewShortArray GetShortArrayRegion SetShortArrayRegion,
    i32: "int" NewIntArray GetIntArrayRegion SetIntArrayRegion,
    i64: "long" NewLongArray GetLongArrayRegion SetLongArrayRegion,
    f32: "float" NewFloatArray GetFloatArrayRegion SetFloatArrayRegion,
    f64: "double" NewDoubleArray GetDoubleArrayRegion SetDoubleArrayRegion,
}

impl Env {
    /// This thread's environment, if it is a Java thread.
    pub fn current() -> Option<Env> {
        let (vm, mut env) = (VM.load(Relaxed), std::ptr::null_mut());
        // SAFETY: the JVM gave this pointer on load, and it stays valid for the life of the process.
        let status =
            unsafe { vm.as_ref().map(|table| ((**table).v1_2.GetEnv)(vm, &mut env, JNI_VERSION_1_8)) };
        (status == Some(JNI_OK)).then_some(Env(env.cast()))
    }

    /// Runs `work` on any thread, with its own local references. A Rust thread is attached only meanwhile,
    /// and as a daemon, so it never keeps the JVM from exiting.
    pub fn attached<T>(work: impl FnOnce(Env) -> Result<T>) -> Result<T> {
        struct Frame(Env, Option<*mut sys::JavaVM>);
        impl Drop for Frame {
            fn drop(&mut self) {
                // SAFETY: this undoes the push, and the attach if there was one, on the same thread.
                unsafe {
                    jni!(self.0, v1_2.PopLocalFrame, std::ptr::null_mut());
                    if let Some(vm) = self.1 {
                        jni!(self.0, v1_1.ExceptionClear);
                        ((**vm).v1_1.DetachCurrentThread)(vm);
                    }
                }
            }
        }
        let (env, attached) = match Env::current() {
            Some(env) => (env, None),
            None => {
                let (vm, mut env) = (VM.load(Relaxed), std::ptr::null_mut());
                let name = c"ctxpool-native".as_ptr().cast_mut();
                let mut args =
                    sys::JavaVMAttachArgs { version: JNI_VERSION_1_8, name, group: std::ptr::null_mut() };
                // SAFETY: the JVM is valid as in `current`, and the arguments outlive the call.
                let status = unsafe {
                    vm.as_ref().map(|table| {
                        ((**table).v1_4.AttachCurrentThreadAsDaemon)(vm, &mut env, (&raw mut args).cast())
                    })
                };
                ensure!(
                    status == Some(JNI_OK),
                    InvalidState,
                    "the JVM is exiting, or has no room for a thread"
                );
                (Env(env.cast()), Some(vm))
            }
        };
        // SAFETY: the environment is this thread's. HotSpot refuses only a capacity far larger than this.
        unsafe { jni!(env, v1_2.PushLocalFrame, 16) };
        let frame = Frame(env, attached);
        work(frame.0)
    }

    pub fn has_exception(self) -> bool {
        // SAFETY: the environment is this thread's.
        unsafe { jni!(self, v1_2.ExceptionCheck) }
    }

    /// Fails if the JVM has thrown. The exception stays pending, for the Java caller to get.
    pub fn check(self) -> Result<()> {
        if self.has_exception() { Err(err!(Internal, "the JVM threw inside a native call")) } else { Ok(()) }
    }

    fn checked(self, object: jobject) -> Result<Object> {
        self.check().map(|()| Object(object))
    }

    pub fn global(self, object: Object) -> Result<Global> {
        // SAFETY: the reference is valid for this call.
        let global = Object(unsafe { jni!(self, v1_1.NewGlobalRef, object.0) });
        ensure!(!global.is_null(), Internal, "the JVM has no room for a reference");
        Ok(Global(global))
    }

    pub fn delete(self, local: Object) {
        // SAFETY: the caller made this local reference, and does not use it again.
        unsafe { jni!(self, v1_1.DeleteLocalRef, local.0) }
    }

    pub fn length(self, array: Object) -> Result<usize> {
        ensure!(!array.is_null(), InvalidArgument, "an array is null");
        // SAFETY: the reference is to an array.
        Ok(unsafe { jni!(self, v1_1.GetArrayLength, array.0) } as usize)
    }

    pub fn new_array<T: Primitive>(self, values: &[T]) -> Result<Object> {
        let array = self.checked(T::new_array(self, java_length(values.len())?).0)?;
        T::set_region(self, array, 0, values);
        self.checked(array.0)
    }

    pub fn element(self, array: Object, index: usize) -> Result<Object> {
        // SAFETY: the reference is to an array of objects, whose bounds the JVM checks.
        self.checked(unsafe { jni!(self, v1_1.GetObjectArrayElement, array.0, index as i32) })
    }

    pub fn new_strings(self, texts: &[String]) -> Result<Object> {
        let length = java_length(texts.len())?;
        // SAFETY: each step is checked before the next, and every element is a string.
        unsafe {
            let class = self.checked(jni!(self, v1_1.FindClass, c"java/lang/String".as_ptr()))?;
            let array =
                self.checked(jni!(self, v1_1.NewObjectArray, length, class.0, std::ptr::null_mut()))?;
            for (index, text) in (0..).zip(texts) {
                let string = self.new_string(text)?;
                jni!(self, v1_1.SetObjectArrayElement, array.0, index, string.0);
                self.delete(string);
                self.check()?;
            }
            Ok(array)
        }
    }

    pub fn string(self, string: Object) -> Result<String> {
        ensure!(!string.is_null(), InvalidArgument, "a string is null");
        // SAFETY: the reference is to a string, and the vector has room for all of it.
        let units = unsafe {
            let mut units = vec![0; jni!(self, v1_1.GetStringLength, string.0) as usize];
            jni!(self, v1_2.GetStringRegion, string.0, 0, units.len() as i32, units.as_mut_ptr());
            units
        };
        self.check()?;
        String::from_utf16(&units).map_err(|_| {
            err!(
                InvalidArgument,
                "{:?} is not Unicode: it has half a surrogate pair",
                String::from_utf16_lossy(&units)
            )
        })
    }

    pub fn new_string(self, text: &str) -> Result<Object> {
        let units: Vec<u16> = text.encode_utf16().collect();
        let length = java_length(units.len())?;
        // SAFETY: the pointer and length are the vector's.
        self.checked(unsafe { jni!(self, v1_1.NewString, units.as_ptr(), length) })
    }

    /// The address and capacity of a direct `ByteBuffer`.
    pub fn direct_bytes(self, buffer: Object) -> Result<(*mut u8, usize)> {
        // SAFETY: the reference is to a buffer. Both functions answer for one that is not direct.
        let (address, capacity) = unsafe {
            (
                jni!(self, v1_4.GetDirectBufferAddress, buffer.0),
                jni!(self, v1_4.GetDirectBufferCapacity, buffer.0),
            )
        };
        ensure!(!address.is_null() && capacity >= 0, InvalidArgument, "the ByteBuffer has no native memory");
        Ok((address.cast(), capacity as usize))
    }

    /// # Safety
    ///
    /// The memory must stay mapped for as long as the buffer is reachable.
    pub unsafe fn new_direct_bytes(self, address: u64, length: i32) -> Result<Object> {
        // SAFETY: the caller keeps the memory mapped.
        self.checked(unsafe { jni!(self, v1_4.NewDirectByteBuffer, address as *mut c_void, length.into()) })
    }

    /// Calls an instance method that returns an object and takes `args`. What it throws is cleared and
    /// becomes an error, so a method that wants its exception kept must catch it.
    pub fn call(self, object: Object, name: &CStr, signature: &CStr, args: &[jvalue]) -> Result<Object> {
        self.check()?;
        // SAFETY: the method is looked up by the signature that the arguments follow, and called only if found.
        unsafe {
            let class = jni!(self, v1_1.GetObjectClass, object.0);
            let method = jni!(self, v1_1.GetMethodID, class, name.as_ptr(), signature.as_ptr());
            self.delete(Object(class));
            let result =
                self.check().map(|()| jni!(self, v1_1.CallObjectMethodA, object.0, method, args.as_ptr()));
            result.and_then(|result| self.checked(result)).map_err(|_| {
                jni!(self, v1_1.ExceptionClear);
                err!(Internal, "the Java method {} threw", name.to_string_lossy())
            })
        }
    }

    /// Throws what a static method returns. If that fails, its own exception is left pending instead.
    pub fn throw_from(self, class: &CStr, name: &CStr, signature: &CStr, args: &[jvalue]) {
        // SAFETY: as for `call`, and the method returns a Throwable.
        let throw = || unsafe {
            let class = self.checked(jni!(self, v1_1.FindClass, class.as_ptr()))?;
            let method = jni!(self, v1_1.GetStaticMethodID, class.0, name.as_ptr(), signature.as_ptr());
            self.check()?;
            let exception =
                self.checked(jni!(self, v1_1.CallStaticObjectMethodA, class.0, method, args.as_ptr()))?;
            Result::<_>::Ok(jni!(self, v1_1.Throw, exception.0))
        };
        let _ = throw();
    }
}

fn java_length(length: usize) -> Result<i32> {
    i32::try_from(length).map_err(|_| err!(InvalidArgument, "{length} values are too many for a Java array"))
}
