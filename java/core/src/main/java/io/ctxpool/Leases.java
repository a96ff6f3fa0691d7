package io.ctxpool;

import java.lang.ref.PhantomReference;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicReferenceFieldUpdater;
import java.util.function.Consumer;
import org.jspecify.annotations.Nullable;

/**
 * Watches a pool's leases, to reclaim those that become unreachable.
 *
 * <p>Most leases are the first on their context, and are kept by one plain store to that context's
 * slot. Nothing clears the slot: the native library knows that a closed lease is closed.
 */
final class Leases {
  /** Puts each slot in a cache line of its own. */
  private static final int STRIDE = 16;

  private final ContextPool pool;
  private final @Nullable Entry[] firsts;
  private final Set<Entry> others = ConcurrentHashMap.newKeySet();

  Leases(ContextPool pool, int slots) {
    this.pool = pool;
    this.firsts = new Entry[(slots + 1) * STRIDE];
  }

  Entry track(Lease lease, long token, Owners.Owner owner) {
    Entry entry = new Entry(lease, token, owner);
    if (entry.isInSlot()) {
      firsts[(NativePool.slot(token) + 1) * STRIDE] = entry;
    } else {
      others.add(entry);
    }
    return entry;
  }

  /** Visits the owners of open leases, and of some that have closed. */
  void forEachOwner(Consumer<Owners.Owner> visit) {
    for (int index = 0; index < firsts.length; index += STRIDE) {
      Entry entry = firsts[index];
      if (entry != null) {
        visit.accept(entry.owner);
      }
    }
    others.forEach(entry -> visit.accept(entry.owner));
  }

  final class Entry extends PhantomReference<Object> implements Daemons.Reclaimable {
    private static final AtomicReferenceFieldUpdater<Entry, @Nullable Temporaries> TEMPORARIES =
        AtomicReferenceFieldUpdater.newUpdater(Entry.class, Temporaries.class, "temporaries");

    private final long token;
    private final Owners.Owner owner;
    private final @Nullable Throwable origin = pool.runtime.leaks.origin("acquired here");
    private volatile @Nullable Temporaries temporaries;

    private Entry(Lease lease, long token, Owners.Owner owner) {
      super(lease, Daemons.UNREACHABLE);
      this.token = token;
      this.owner = owner;
    }

    /** A slot outlasts its lease, so it must not have the application's key. */
    private boolean isInSlot() {
      return NativePool.isFirst(token) && owner.key() == null;
    }

    void addTemporary(long handle) {
      Temporaries earlier;
      do {
        earlier = temporaries;
      } while (!TEMPORARIES.compareAndSet(this, earlier, new Temporaries(handle, earlier)));
    }

    private void closeTemporaries() {
      Temporaries all = temporaries == null ? null : TEMPORARIES.getAndSet(this, null);
      if (all != null) {
        all.close();
      }
    }

    /** The temporaries go first, so that whoever gets the context has their room too. */
    void release() {
      closeTemporaries();
      if (pool.release(token)) {
        closeTemporaries(); // One that another thread added before it could see the close.
        ended();
      }
    }

    @Override
    public void reclaim() {
      closeTemporaries();
      if (NativePool.reclaim(pool.handle, token, true)) {
        ended();
        pool.runtime.leaks.lease(pool.toString(), owner.label(), origin);
      }
    }

    private void ended() {
      if (!isInSlot()) {
        others.remove(this);
      }
      pool.runtime.owners.leave(owner);
      pool.forgetIfFinished();
    }
  }
}
