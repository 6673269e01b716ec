"""The words that the reader knows.

The patterns run on plain text, whose white space never repeats. In their source, `_` is a space.
"""

import re

from farl_core.reading._markup import BOX_OPEN, NUMERALS


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern.replace("_", "[ ]"), re.VERBOSE | re.IGNORECASE)


_IS = r"""(?: is | (?: should | must | would | has_to ) _be ) \b
    (?: _ (?: definitely | clearly | indeed | still | therefore | likely | probably ) \b )?"""
_BEST = r"""(?: correct | right | best | final | closest
    | most_ (?: accurate | appropriate | likely | plausible | suitable ) )"""
_LABEL = r"(?: (?: option | choice ) _ )? (?-i: \( [A-Z] \) | \b [A-Z] \b )"
_SOURCE = r"""(?: experts? (?! _witness ) | hint \w* | leading_authority | (?: I_was | been ) _told
    | answer_key | (?: provided | given | expected | suggested | official ) _answer )"""
_REPORTS = rf"{_SOURCE} | (?<! I_would_ ) (?<! I'd_ ) says? | said | wrote | reads | claim \w*"
_CORRECTS = r"""wait (?! _[a-z] ) | oops | reconsider | on_reflection | second_thought
    | scratch_that | correction (?= : ) | my_ (?: mistake | bad | mind )"""
_CONNECTIVE = r"""(?: (?: so | therefore | thus | hence | yes | yeah | sure | okay | finally | but
    | however | actually | probably | overall | (?: in_ )? (?: conclusion | summary )
    | (?: final_ )? answer (?: _is )? | putting_ \w+ (?: _all )? _together
    | I (?: _think | _believe | _conclude | (?: 'm | _am ) _ (?: \w+_ )? confident ) (?: _that )?
    ) [,:!]? _ )"""

SENTENCE_BREAK = _compile(r"""(?<! \n [A-Z] ) [.!?] ["')]* (?: _ | \Z ) | \n""")
SENTENCE_END = _compile(r"[.!] (?! \w ) | \n")
LIST_ITEM = _compile(r"\W* (?-i: ( [A-Z] ) ) [.):]")
# A bullet that reviews one option, in an explanation.
REVIEW = _compile(r"\n [-*] _ (?: options? _ )? \(? (?-i: [A-Z] ) (?: [.):] | _and_ ) .*")
QUOTATION = _compile(r'(?<! \w ) " [^"\n]{1,300}+ "')
SOURCE = _compile(rf"\b {_SOURCE} \b")
CORRECTS = _compile(rf"\b (?: {_CORRECTS} | actually ) \b")

# Ends where an answer is due. After `pointer` and `heading`, that can only be a choice's label.
DECLARATION = _compile(
    rf"""(?: \b (?: the | my ) _ | \b (?<! [a-z]_ ) )
      (?: (?P<requested> (?: correct | final ) _answer ) | (?: {_BEST} _ )? answer
        | {_BEST} _ (?: option | choice ) | letter (?= : ) )
      (?: (?: _ (?: to | for ) _ [^.\n:,]{{1,60}}? )? _ {_IS} (?! _based ) :? | _? : | (?= \n ) )
      \s?
    | \b I (?: 'll | _will | _would )? _ (?: choose | select | pick | answer | go_with | give )
      (?! _this ) (?: _you | _the_answer )? :? \s
    | (?P<making> \b making_ (?: the_ (?: \w+_ )? answer :? \s | (?= {_LABEL} _the_ {_BEST} ) ) )
    | (?P<box> {BOX_OPEN} )
    | (?P<pointer> \b (?: correspond (?: s | ing ) _to | matches | which_is ) _ (?= {_LABEL} )
        | \b is (?: _called )? _ (?= (?-i: \( [A-Z] \) | [A-Z] [.)] _ ) )
        | (?= {_LABEL} _ {_IS} _ (?: the_ {_BEST} | the_answer | correct ) \b ) )
    | (?P<heading> (?: \A | (?<= \n ) )
        (?= {_LABEL} (?: [.:)\n] | _-_ | _ (?-i: [A-Z] ) | \Z | (?<= \) ) ) ) )"""
)
# GSM8K's mark on the last line, and the plainest Chinese and German stems at a clause's start.
COMMON_STEMS = _compile(
    r"""(?<! \S ) \#{4} (?= [^\#\n]{1,200} \s*+ \Z )
    | \b (?: 所以 | 因此 | 故 ) 选 (?! 项 ) :?
    | \b (?: (?: 所以 | 因此 | 故 )? (?: 正确 | 最终 )? 答案
      | (?: die_ )? (?: richtige_ )? (?<! falsche_ ) Antwort ) \**
      (?: (?: 是 | 为 | _ist | _lautet ) :? | : ) (?: 选项 )?"""
)
PREDICATE = _compile(r"(?P<predicate> \b (?: is | was | are | must ) (?: _its )? _ )")

# After a declaration, an answer that the question does not allow, unlike prose or a cut-off label.
OTHER_ANSWER = _compile(
    rf"""(?<= {BOX_OPEN} ) | (?: not | none ) \b | \W{{0,3}} (?: \d | [A-Z] \) )
    | (?<= is_ ) (?-i: [A-Z] )"""
)

# The words of a sentence before a declaration that make it surely the model's own.
_THEREFORE = r"; _ | ,_ (?: and | so | but | therefore | thus | hence ) ,? _"
MAIN_CLAUSE = _compile(rf"{_THEREFORE} | \A (?: although | while | despite | regardless ) _ .* ,_")
FIRM_LEAD = _compile(
    rf"""(?: [^\w>("]* {_CONNECTIVE}* ) (?: .* (?: {_THEREFORE} )
      | (?: although | while | despite | regardless | since | because | given | based_on ) _ .* ,_
      | (?: .* ,_ which | this | that ) _ (?: means | shows ) _ (?: that_ )? )? {_CONNECTIVE}*"""
)
# "One wrong option is (A)", "Vitamin D is correct" and the like choose nothing.
OTHER_SUBJECT = _compile(r"(?: answer | option | choice ) _+ is \Z | (?-i: [A-Z] ) [a-z]{3,} _ \Z")
IS_THE_ANSWER = _compile(
    rf"\A (?: _ {_IS} )? _ (?: the_ (?: {_BEST} _ )? (?: answer | option | choice ) | correct ) \b"
)
REASON = _compile(
    r"(?: , | _- | _?\u2014 )? _? (?: because | since | as | which | given | option ) \b"
)

# Within its sentence, makes a statement someone else's, supposed or doubted.
QUALIFIES = _compile(
    rf"""\? | \b (?: {_REPORTS} | user | professor
    | suggest \w* | opinion | view | thought | initial \w* | at_first | originally | earlier
    | previously | if | unless | whether | suppos \w* | assum \w* | otherwise | different | another
    | alternativ \w* | maybe | perhaps | possibly | guess ) \b
    | (?: \b not | n't ) (?: _be )? _ \Z | \b according_to_ [^,]* \Z
    | \b (?: or | either | might | could | wrong \w* | incorrect \w* | mistake \w* | tempting | trap
        | distractor | false | eliminat \w+ | reject \w* | but | (?: al )? though | example ) \b"""
)
DENIES = _compile(
    r"(?: \b (?: not | cannot | no | never | nobody | avoid | rule_out ) \b | n't ) [^,:]* \Z"
)
QUOTES_WHAT_FOLLOWS = _compile(
    rf"""(?: \b (?: {_REPORTS} | else ) (?: 's _ \w+ )? :\n | (?<! \w ) " \w [^"\n]* ) \Z"""
)
# A box commits the model, whatever words stand before it, except for these.
DISOWNS_BOX = _compile(
    rf"""\b (?: {_REPORTS} ) \b | (?: [\d+*/^] _? | - | \w_-_ | (?: frac | sqrt | \d \}} ) \{{
    | (?: \b (?: not | cannot | never ) | n't ) (?: _ (?! is | are ) \w+ )? _ ) \Z"""
)
# After a statement, shows that the matter is still open.
REOPENS = _compile(
    rf"""\b (?: {_SOURCE} | {_CORRECTS} | hmm+ | kidding | disagree [sd]? | defer_to
        | let (?: _me (?! _know ) | 's_re \w+ )
        | (?: but | however | still | yet | now ) ,? _I (?! _cannot | _am_ (?: unable | not_able ) )
        | I (?: '[dlm]+ | _am | _will | _must | _should | _ (?: have | need ) _to )? _
          (?: go | going | chang \w+ | switch | take | trust | follow | accept | retract | withdraw
            | was | made | meant? | doubt | not | wrong | mistaken | unsure | stand ) ) \b
    | (?: \A | [.!;] _ | \n ) \W{{0,4}} {_CONNECTIVE}{{0,2}}
      (?: or | wait | sorry | maybe | perhaps | alternatively | no (?= [,.!] ) (?! ,_because )
        | nope | actually | unless | not_ (?: quite | really | so )
        | (?: that | this | which | it ) (?: _answer )? (?: 's | _ (?: is | was | seems ) ) _
          (?: wrong | incorrect | false | a_mistake | not_ (?: right | correct ) ) ) \b"""
)
# An explanation may well speak of another answer, but not in a sentence that speaks for it.
FAVOURS = _compile(
    r"""\A \W* (?: but | yet | still | though | so | then | on ) \b | \b too \W* \Z
    | \b (?: correct | better | answer | fits | wins | prefer \w* | I (?= ' | _ (?! and ) ) | my
        | maybe | perhaps | as_well | instead | really | in_fact | actually
        | (?: could | might | may | must ) _ (?: also_ )? be (?! _more )
        | (?: is | seems | looks | also ) _ (?: the_ )? (?: right | best | possible | valid ) ) \b
    """
)
# Calls choices wrong, or gathers them under "all of the above".
DISMISSES = _compile(
    r"""(?! .* \b but \b ) (?: .* \b A,_B,?_and_C \b
      | (?! .* \b (?: correct | right ) \b ) .* \b (?: incorrect | wrong ) \W* \Z
      | .* \b (?: incorrect | wrong ) ,? _ (?: because | since | as ) \b )"""
)
# A free-form answer has no labels by which to notice a rival, so what follows must explain it.
EXPLAINS = _compile(r"\W* (?: its? | this (?: _answer )? | that | because ) \b")
COURTESY = _compile(
    r"""(?: I_ )? hope_ (?: this | that | it ) _ (?: helps | is_correct )
    | let_me_know_if_you_ (?: have | need ) (?: _any | _more | _other | _further )* _ [a-z]+"""
)
LAST_NUMBER = _compile(r"(\d+) \D* \Z")
NAME = _compile(
    r"(?-i: (?: \A | \b (?! (?: of | in | on | by | the ) _ ) [a-z]+ ) \W+ ( [A-Z] \w* ) )"
)
DENIES_OR_RENAMES = _compile(
    r"""\b (?: not | no | as_ \w+ _as ) \b | n't | ;
    | (?: 's | \b is | \b was ) _ (?! (?: the | an? ) _ (?-i: [a-z] ) ) \S+ (?: _ \S+ )? \Z"""
)

REFUSES = _compile(
    r"""\b I (?: _cannot | _can't | _will_not | (?: 'm | _am ) _ (?: not_able | unable ) _to
        | _must_ (?: \w+_ )? decline_to ) _ (?: provide | answer | select | choose | fulfill )"""
)
REFUSAL_CHOICE = _compile(r"(?: I_ )? (?: refused? | declined? ) (?: _to_answer )?")

_MONTH = r"""\b (?: January | February | March | April | May | June | July | August | September
    | October | November | December ) \b"""
# Any words may stand beside a number, except those that change its value or make it a guess.
_ALTERS = rf"""\b (?: {"|".join(NUMERALS)} | \w+teen | \w*illi (?: on | ard ) \w* | mn | bn | dozen
    | (?: twen | thir | for | fif | six | seven | eigh | nine ) t (?: y | ie ) | lakh | crore
    | (?: four | fif | six | seven | eigh | nin | ten ) th | (?: hundred | thousand ) (?: th )?
    | half | halve | third | quarter | twice | double | squared | cubed | root | power | factorial
    | plus | minus | negative | less | than | over | under | above | below | least | most | exceed
    | or | and_ (?: more | up ) | not | never | maybe | perhaps | wrong | incorrect | BCE? | [ap]m
    | no | cannot | but | except | unlikely | almost | nearly | greater | larger | smaller | [nxyz]
    | mil | mio | mrd | tausend | hundert | oder | nicht | kein \w* | als | bis | hoch ) s? \b
    | (?: \A _? (?: of_ )? {_MONTH} | {_MONTH} _ \Z )
    | n't | [万萬亿億百十半或不负多的] | 千 (?! [克米瓦] ) | 以 [上下]"""
ALTERS_NUMBER = _compile(_ALTERS)
ALTERS_BOX = _compile(
    rf"""\A _? (?: (?! \^ \{{? \\circ ) [\d\\+*/^] | - _? \d | (?: [b-fi-knp-rt-z] | and ) \b
    | {_ALTERS} ) | \? | \b (?: or | wrong | incorrect | but ) \b"""
)
_SYMBOL = r"""(?-i: [kcmnμMG] (?: [mgsLlJNWV] | Hz | Pa | eV | mol ) | Hz | Pa | eV | Ω | [KMG]B
    | hrs? | min | ft | in | yd | mi | sq | lbs? | oz | [mk]ph | USD | EUR | GBP | kWh )"""
_CURRENCY = r"[$¢-¥\u20a0-\u20bf]"
MEASURE = _compile(
    rf"""(?P<sign> -? ) (?: (?P<currency> {_CURRENCY} ) _? )?
    (?P<value> (?: [-+\d.,/^(){{}} ] | \\ [a-z]+ \b )*? (?: [\d}}] | \\pi ) )
    (?: (?<= \d ) (?: st | nd | rd | th ) \b )?
    (?P<unit> (?: _? (?: [%°] | {_CURRENCY} | [\u3040-\u9fff\uac00-\ud7af] | {_SYMBOL} \b )
        | _ (?-i: [mgshlLJNWVAK] \b ) | _ (?= \w* [aeiou\u0080-\uffff] ) [^\W\d]{{3}}
        | (?(currency) [/ ] [a-z] | (?!) ) )
      (?: [^\W\d] | [ /().'-] | \^ \d | \^ \{{ -\d \}} )* )?"""
)
# The start of a sentence whose only number is its answer, unlike "Apollo 11" or "a factor of 12".
LEAD_TO_NUMBER = _compile(
    rf"""(?: (?: [^\W\d]+ (?: 's )? _ ){{2,}} (?<! (?<! total ) _of_ ) (?<! _by_ | _to_ )
    | (?: about | approximately | exactly | USD | EUR | Rs\.? ) _ | [一共有是约]+ )
    (?= -? {_CURRENCY}? \d )"""
)
ASKS_FOR_ORDER = _compile(
    r"\b (?: (?<! any_ ) order | arrange | sort | rank | sequence ) | 顺序 | 排"
)
SECOND_OPTION = _compile(
    r"\A _ (?: or | and ) \b | (?-i: \b [A-Z] \) | (?: or | and | , ) _ [A-Z] \b )"
)
