/* The guard and the claim, for one slot of one hook. docs/how-it-works/faults.md says what this covers and what it assumes.
 *
 * Each step names the function that it stands for. -DWITHOUT=NAME takes one of the safeguards away, and -DLOCKS=0 is
 * lock="lease". A worker's number is also its token, and 0 is nobody.
 */

#define LOCK 1             /* A slot needs its lock, and so does an eviction. */
#define LEASE 2            /* A slot needs its lease. */
#define GRACE 3            /* An eviction needs a mark that is older than the grace. */
#define RECHECK 4          /* An eviction reads the lease again, under its row lock. */
#define PROOF 5            /* Only the holder's own file, unlocked, proves its death; a missing one does not. */
#define SUPERVISOR 6       /* That file stays locked until the holder's process trees are gone. */
#define ABANDON 7          /* An eviction records the holder's open run. */
#define REVISION 8         /* A claim needs the event to be as it was read. */
#define TOKEN 9            /* A claim needs the lease to be ours, and unmarked. */
#define ONE_COMMIT 10      /* The run is inserted in the commit that moves the event. */
#define ASK 11             /* A claim that got no answer starts only if its run is found. */
#define AWAIT 12           /* That search first waits for the claim's transaction to end. */
#define FINISH_IF_OPEN 13  /* A finish changes only a run that is open. */
#define FENCE 14           /* A fence passes only while its run is open. */
#define FENCE_ROW 15       /* An eviction backs off from a run that is inside a fence. */
#define CONFIRM 16         /* A holder that cannot renew its lease goes on only while its lock is confirmed. */
#define with(safeguard) (WITHOUT != safeguard)

mtype = { open, done, crashed, marked, ripe };

/* The database */
byte lock, lease;
bool expired;
mtype mark;
byte next = 1;  /* The occurrence that is due, which is also the event's revision. */
mtype status[OCCURRENCES + 1];
byte owner[OCCURRENCES + 1];
bool fenced[WORKERS + 1];
byte doubt, doubt_end, doubt_claim;  /* A commit that got no answer and has not ended. It keeps its rows locked.
                                        One that has not yet begun is as good as rolled back: Claims.withdraw. */

/* The hosts. A silent worker is frozen or cut off. */
bool dead[WORKERS + 1], silent[WORKERS + 1], holds[WORKERS + 1], running[WORKERS + 1];
/* A backup or another transaction holds up a worker's renewals. One that goes on has not told its callback to stop. */
bool held_up[WORKERS + 1], goes_on[WORKERS + 1];

/* Only for the promises */
bool started[OCCURRENCES + 1], lost_lock[WORKERS + 1], overdue[WORKERS + 1];
byte faults, i;

#define me (_pid + 1)
#define locking (LOCKS && with(LOCK))
#define quiet(w) (dead[w] || silent[w] || held_up[w] || !holds[w])
#define confirmed(w) (held_up[w] && (lock == w || !with(CONFIRM)))  /* HeldSlot._renewed */
#define excused(w) (overdue[w] && (lost_lock[w] || (!LOCKS && !goes_on[w])))  /* The exception to promise 2. */
#define proved_dead(w) (!with(PROOF) || (dead[w] && (!running[w] || !with(SUPERVISOR))))  /* is_proved_dead */
#define may_claim(n) ((n == next || !with(REVISION)) && ((lease == me && !mark) || !with(TOKEN) || !with(LEASE)))
#define each(first, last, body) i = first; do :: i <= last -> body; i++ :: else -> break od; i = 0
#define when(condition, body) if :: condition -> body :: else -> skip fi
#define promise(name, condition) when(!(condition), printf(name); assert(false))

inline unlock(w) { when(lock == w, lock = 0) }
inline disconnect(w) { unlock(w); lost_lock[w] = holds[w] }

inline free_lease() {  /* Leases._clear, Runs.abandon */
    each(1, OCCURRENCES, when(with(ABANDON) && status[i] == open && owner[i] == lease, status[i] = crashed));
    each(1, OCCURRENCES, promise("broken: nothing lost\n", status[i] != open || owner[i] != lease));
    lease = 0; expired = false; mark = 0
}

inline write(w, ended, claimed) {  /* Claims.finish_and_claim */
    when(ended && (status[ended] == open || !with(FINISH_IF_OPEN)),
        promise("broken: one outcome\n", status[ended] == open); status[ended] = done);
    when(claimed, next = claimed + 1; owner[claimed] = w; when(with(ONE_COMMIT), status[claimed] = open))
}

active [WORKERS] proctype Worker() provided (!dead[me] && !silent[me]) {
    byte seen, ended, claimed, victim;
    bool proved;

idle:
    if
    :: d_step { next <= OCCURRENCES && (!lease || !with(LEASE)) -> seen = next }  /* find_due, DueEvents.page */
    :: d_step { lease && !doubt && expired && !mark -> mark = marked }; goto idle  /* Leases.suspect */
    :: d_step { lease && expired && (mark == ripe || !with(GRACE)) -> victim = lease }; goto evict  /* Guard.challenge */
    :: d_step { lease && proved_dead(lease) -> victim = lease; proved = true }; goto evict  /* Guard.challenge */
    fi;
    if  /* Holder.take_lock */
    :: d_step { !lock -> lock = (locking -> me : 0) }
    :: lock -> goto leave
    fi;
    if  /* Leases.take */
    :: d_step { !lease || !with(LEASE) -> lease = (with(LEASE) -> me : 0); holds[me] = true; overdue[me] = false;
                lost_lock[me] = locking && lock != me }
    :: lease -> goto leave
    fi;

commit:  /* Commits._commit: the end of one run and the claim of the next */
    atomic {
        !doubt;
        claimed = (seen && (lock == me || !locking) && may_claim(seen) -> seen : 0);  /* _may_claim */
        seen = 0;
        when(claimed, overdue[me] = false);
        if
        :: write(me, ended, claimed); ended = 0
        :: faults < FAULTS -> faults++; doubt = me; doubt_end = ended; doubt_claim = claimed; goto recover
        fi
    };
call:
    if
    :: !claimed && ended -> goto commit  /* Engine._send_postponed */
    :: !claimed && !ended -> goto release
    :: d_step {  /* Engine._call */
        claimed;
        when(!with(ONE_COMMIT) && !status[claimed], status[claimed] = open);
        promise("broken: once\n", !started[claimed] && next > claimed);
        each(1, WORKERS, promise("broken: alone\n", !running[i] || excused(i) || excused(me)));
        started[claimed] = true; running[me] = true
    }
    fi;
    fenced[me] = status[claimed] == open || !with(FENCE);  /* Runs.fence */
    d_step {  /* The callback commits its fenced write, and returns. */
        promise("broken: fenced\n", !fenced[me] || status[claimed] == open);
        fenced[me] = false; running[me] = false; ended = claimed; claimed = 0;
        seen = (next <= OCCURRENCES -> next : 0)  /* Chooser.choose */
    };
    goto commit;

recover:  /* Commits._find_claims */
    atomic {
        doubt != me || !with(AWAIT);  /* Leases.await_claims */
        when(with(ASK) && claimed && (status[claimed] != open || owner[claimed] != me), claimed = 0);  /* Runs.open_under */
        when(claimed, ended = 0)
    };
    goto call;

evict:  /* Guard._evict */
    if
    :: d_step { !lock -> lock = (locking -> me : 0) }
    :: lock -> goto leave
    fi;
    d_step {  /* Leases.evict */
        when(lease == victim && !doubt && (!fenced[victim] || !with(FENCE_ROW))
             && (proved || !with(RECHECK) || (expired && (mark == ripe || !with(GRACE)))), free_lease())
    };
    goto leave;

release:
    if
    :: d_step {  /* Leases.release. Nothing has gone wrong with this worker, so it must have called all that it claimed. */
        !doubt;
        each(1, OCCURRENCES, promise("broken: nothing lost\n", status[i] != open || owner[i] != me || started[i]));
        holds[me] = false; when(lease == me, free_lease())
    }
    :: d_step { faults < FAULTS -> faults++; holds[me] = false }  /* Holder._release_leases leaves it to expire. */
    fi;
leave:
    atomic { when(doubt != me, unlock(me)); seen = 0; victim = 0; proved = false };  /* Holder.release_lock */
    goto idle
}

/* What happens to each worker, or beside it. */
active [WORKERS] proctype Host() {
#define w (_pid - WORKERS + 1)
    do
    :: d_step {  /* Holder._renew_leases */
        !quiet(w) && lease == w && !doubt -> expired = false; mark = 0; overdue[w] = false;
        when(locking && !lock, lock = w; lost_lock[w] = false)
    }
    :: d_step { lease == w && quiet(w) -> expired = true }  /* Lease.expired */
    :: d_step { lease == w && quiet(w) && mark == marked -> mark = ripe; overdue[w] = true; goes_on[w] = confirmed(w) }  /* Lease.grace_left */
    :: d_step { faults < FAULTS && !dead[w] -> faults++; dead[w] = true; disconnect(w) }  /* kill -9 */
    :: d_step { dead[w] && running[w] -> running[w] = false }  /* kill_descendants */
    :: d_step { dead[w] && fenced[w] -> fenced[w] = false }  /* The server rolls its transaction back. */
    :: d_step { faults < FAULTS && !dead[w] && !silent[w] -> faults++; silent[w] = true }
    :: d_step { silent[w] -> silent[w] = false }
    :: d_step { faults < FAULTS && !quiet(w) && running[w] -> faults++; held_up[w] = true }
    :: d_step { held_up[w] -> held_up[w] = false }
    :: d_step { faults < FAULTS && lock == w -> faults++; disconnect(w) }  /* Its connection is lost. */
    od
}

active proctype Database() {
    do
    :: atomic {  /* The commit in doubt lands or is rolled back, and its connection ends. */
        doubt;
        if :: write(doubt, doubt_end, doubt_claim) :: skip fi;
        disconnect(doubt); doubt = 0; doubt_end = 0; doubt_claim = 0
    }
    :: d_step {  /* A restart, which outlasts the lease. */
        faults < FAULTS && !doubt -> faults++; expired = lease > 0;
        each(1, WORKERS, disconnect(i); fenced[i] = false)
    }
    :: d_step { next > 1 && !status[next - 1] -> promise("broken: nothing lost\n", !dead[owner[next - 1]]) }
    od
}
